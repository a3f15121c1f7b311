"""The torch stand-ins that no tiny model reaches, against vLLM's own layers and kernels."""

import pytest
import torch

from moelora_patches.vllm.versions.release import since

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the CPU platform")


@pytest.fixture(autouse=True)
def host():
    import vllm._custom_ops  # noqa: F401
    from vllm.config import VllmConfig, set_current_vllm_config

    torch.manual_seed(0)
    with set_current_vllm_config(VllmConfig()):
        yield


@pytest.mark.parametrize(
    ("op", "arguments", "layer", "layer_arguments"),
    [
        ("silu_and_mul", (), "SiluAndMul", ()),
        ("gelu_and_mul", (), "GeluAndMul", ("none",)),
        ("gelu_tanh_and_mul", (), "GeluAndMul", ("tanh",)),
        ("swigluoai_and_mul", (), "SwigluOAIAndMul", ()),
        pytest.param(
            *("silu_and_mul_with_clamp", (3.0, 1.5, 1.0), "SiluAndMulWithClamp", (3.0, 1.5, 1.0)),
            marks=pytest.mark.skipif(not since("0.24"), reason="vLLM has no such layer yet"),
        ),
    ],
)
def test_activations(op, arguments, layer, layer_arguments):
    from vllm.model_executor.layers import activation

    gate_up, out = 6 * torch.randn(9, 32), torch.empty(9, 16)
    getattr(torch.ops._C, op)(out, gate_up, *arguments)
    expected = getattr(activation, layer)(*layer_arguments).forward_native(gate_up)
    torch.testing.assert_close(out, expected)


def test_sigmoid_routing_chooses_with_the_bias_and_weighs_without():
    from vllm._custom_ops import topk_sigmoid

    if not since("0.27"):  # vLLM does not pass the last arguments yet
        topk_sigmoid = torch.ops._moe_C.topk_sigmoid
    logits = torch.tensor([[0.2, 0.6, 0.5, 0.1]] * 2).logit()
    bias, is_padding = torch.tensor([0.7, 0, 0, 0]), torch.tensor([False, True])
    weights, (ids, rows) = torch.empty(2, 2), torch.empty(2, 2, 2, dtype=torch.int32)
    topk_sigmoid(weights, ids, rows, logits, True, bias, 2.0, is_padding)
    assert ids.tolist() == [[0, 1], [-1, -1]]
    assert weights[0].tolist() == pytest.approx([0.5, 1.5])


@pytest.mark.parametrize("assignment", ["naive", "sorted", "half of the experts elsewhere"])
def test_the_torch_gemm_matches_the_triton_kernel(assignment):
    import triton.language as tl
    from vllm.model_executor.layers.fused_moe.fused_moe import invoke_fused_moe_triton_kernel
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

    from moelora_patches.vllm.cpu.ops.expert_gemm import expert_gemm

    tokens, experts, top_k = 2 if assignment == "naive" else 40, 16, 2
    config = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 1}
    router_weights, ids = torch.rand(tokens, experts).topk(top_k)
    expert_map = (torch.arange(experts) - 8).clamp(min=-1).int() if "half" in assignment else None
    block = config["BLOCK_SIZE_M"]
    if assignment == "naive":  # a block for each pair, in their own order
        grouping = None, ids.int().flatten(), torch.tensor([ids.numel() * block]).int()
    else:
        grouping = moe_align_block_size(ids.int(), block, experts, expert_map)
    x, weights, bias = torch.randn(tokens, 24), torch.randn(experts, 20, 24), torch.randn(16, 20)
    unquantised = dict.fromkeys(
        ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"),
        False,
    )
    ours, theirs = torch.full((2, tokens, top_k, 20), torch.nan)
    for gemm, out in ((expert_gemm, ours), (invoke_fused_moe_triton_kernel, theirs)):
        arguments = x, weights, out, None, None, router_weights, *grouping, True, top_k, config
        gemm(*arguments, compute_type=tl.float32, B_bias=bias, **unquantised)
    torch.testing.assert_close(ours, theirs)


def test_dense_torch_lora_leaves_base_tokens_and_unmapped_logits_alone():
    from vllm.lora.layers import LoRAMapping

    from moelora_patches.vllm.cpu.ops.stock_lora import TorchPunicaWrapper

    wrapper = TorchPunicaWrapper(8, 8, "cpu")
    wrapper.update_metadata(LoRAMapping((0, 7, 7), (0, 7), is_prefill=True), [7], 2, 6)
    x, a, b = torch.randn(3, 5), torch.randn(1, 1, 4, 5), torch.randn(1, 1, 6, 4)
    linear, embedding, logits = torch.zeros(3, 3, 6)
    wrapper.add_lora_linear(linear, x, (a,), (b,), 1.0, (6,))
    wrapper.add_lora_embedding(embedding, x @ a[0, 0].T, b)
    wrapper.add_lora_logits(logits, x, a, b, 1.0)
    delta = x @ a[0, 0].T @ b[0, 0].T
    for result, adapted in ((linear, [0, 1, 1]), (embedding, [0, 1, 1]), (logits, [0, 1, 0])):
        torch.testing.assert_close(result, delta * torch.tensor(adapted)[:, None])
