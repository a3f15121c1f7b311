"""GLM-4 MoE as on CUDA: it fuses its shared expert, and leaves the routed scale to the layer."""


def install():
    from sglang.srt.models import glm4_moe

    from moelora_patches.sglang.layers import experts

    host_top_k = glm4_moe.TopK

    def top_k(**options):
        """Each rank adds the shared expert's output, so DeepSeek weighs it like this."""
        share = 1 / glm4_moe.get_parallel().moe_ep_size
        return host_top_k(**options | {"fused_shared_experts_scaling_factor": share})

    glm4_moe._is_cuda, glm4_moe.get_stream, glm4_moe.TopK = True, lambda name: None, top_k
    glm4_moe.Glm4MoeForCausalLM.shared_experts_fusion_disable_reason = lambda *_: None
    experts._SCALED_OUTSIDE = ()
