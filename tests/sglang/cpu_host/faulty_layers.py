"""Faults in Qwen3-MoE of the kinds that fusions and loaders bring, for the checks to find."""

import torch
import torch.nn.functional as F

LONG = 60  # tokens, more than any start-up check has


def _bypassed(layer, applies):
    host_forward = layer.forward

    def forward(x, *arguments, **options):
        if applies(len(x)):
            return F.linear(x, layer.weight), None
        return host_forward(x, *arguments, **options)

    layer.forward = forward


def _in_halves(layer):
    host_forward = layer.forward
    layer.forward = lambda x: (torch.cat([host_forward(half)[0] for half in x.chunk(2)]), None)


def install_changed_loads():
    """Each of the four layers of attention is filled in another wrong way."""
    from sglang.srt.models.qwen3_moe import Qwen3MoeForCausalLM

    host_load = Qwen3MoeForCausalLM.load_weights
    changes = {
        "layers.0.self_attn.q_proj": lambda weight: weight.flip(0),
        "layers.0.self_attn.o_proj": lambda weight: weight.flip(1),
    }

    def changed(name, weight):
        module = name.removeprefix("model.").removesuffix(".weight")
        if module in ("layers.1.self_attn.k_proj", "layers.1.self_attn.v_proj"):
            name = name.replace(
                *(("k_proj", "v_proj") if "k_proj" in name else ("v_proj", "k_proj"))
            )
        return name, changes.get(module, lambda same: same)(weight)

    def load_weights(model, weights):
        host_load(model, (changed(*pair) for pair in weights))
        if not hasattr(model, "is_scaled"):  # once, so that the probe's own load shows nothing
            model.is_scaled = True
            model.model.layers[1].self_attn.o_proj.weight.data.mul_(2)

    Qwen3MoeForCausalLM.load_weights = load_weights


def install_changed_norm():
    """In Llama, which has no sweep to vouch for its norms."""
    from sglang.srt.models.llama import LlamaForCausalLM

    host_load = LlamaForCausalLM.load_weights

    def load_weights(model, weights):
        host_load(model, weights)
        model.model.norm.weight.data.add_(1)

    LlamaForCausalLM.load_weights = load_weights


def install():
    from sglang.srt.models.qwen3_moe import Qwen3MoeForCausalLM

    host_init = Qwen3MoeForCausalLM.__init__

    def init(model, *arguments, **options):
        host_init(model, *arguments, **options)
        first, second = model.model.layers
        if model.pp_group.is_first_rank:
            _bypassed(first.self_attn.o_proj, lambda tokens: tokens == 1)
            _in_halves(first.self_attn.qkv_proj)
        if model.pp_group.is_last_rank:
            _bypassed(second.self_attn.o_proj, lambda tokens: 1 < tokens < LONG)
            _bypassed(second.self_attn.qkv_proj, lambda tokens: tokens >= LONG)

    Qwen3MoeForCausalLM.__init__ = init
