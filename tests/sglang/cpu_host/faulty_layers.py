"""Faults in Qwen3-MoE of the kinds that SGLang's fusions bring, for the checks to find unaided."""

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


def install():
    from sglang.srt.models.qwen3_moe import Qwen3MoeForCausalLM

    host_init = Qwen3MoeForCausalLM.__init__

    def init(model, *arguments, **options):
        host_init(model, *arguments, **options)
        first, second = model.model.layers
        _bypassed(first.self_attn.o_proj, lambda tokens: tokens == 1)
        _bypassed(second.self_attn.o_proj, lambda tokens: 1 < tokens < LONG)
        _in_halves(first.self_attn.qkv_proj)
        _bypassed(second.self_attn.qkv_proj, lambda tokens: tokens >= LONG)

    Qwen3MoeForCausalLM.__init__ = init
