"""Activations that no swept family has: SGLang's Triton runner, and ours, against PEFT."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from parity import TOLERANCE, Toy, assert_matches_peft
from sglang_engine import start
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from moelora_plugin.demo.reference import score

GAIN = 8  # on gate and up, so that they often pass 10, the only `swiglu_limit` that SGLang takes
# Changes to SGLang's config of the experts, and what they mean.
ACTIVATIONS = {
    "situ": (
        {"activation": "situ", "gemm1_alpha": 7.0, "gemm1_clamp_limit": 12.0},
        lambda gate, up: 7 * (gate / 7).tanh() * gate.sigmoid() * 12 * (up / 12).tanh(),
    ),
    "bare_situ": (
        {"activation": "situ"},
        lambda gate, up: 4 * (gate / 4).tanh() * gate.sigmoid() * up,
    ),
    "silu_step": (  # so low, it matters whether it comes before SiLU or after
        {"gemm1_clamp_limit": 1.0},
        lambda gate, up: F.silu(gate).clamp(max=1) * up.clamp(-1, 1),
    ),
    "swiglu_limit": (
        {"swiglu_limit": 10.0},
        lambda gate, up: F.silu(gate.clamp(max=10)) * up.clamp(-10, 10),
    ),
}
SHRINK = {"situ": 32, "bare_situ": 24, "silu_step": 1, "swiglu_limit": 32}  # of down


class Experts(Qwen3MoeExperts):
    def forward(self, x, chosen, weights):
        gate, up = torch.einsum("tkoi,ti->tko", self.gate_up_proj[chosen], x).chunk(2, -1)
        hidden = self.activate(gate, up)
        return torch.einsum("tkoi,tki,tk->to", self.down_proj[chosen], hidden, weights)


def toy_with(names, folder):
    toy = Toy("qwen3_moe", folder)
    layers = [layer.mlp.experts for layer in toy.model(None).model.layers]
    for experts, name in zip(layers, names, strict=True):
        experts.gate_up_proj.data *= GAIN
        experts.down_proj.data = (experts.down_proj.data / SHRINK[name]).half().float()
    copy.deepcopy(toy.model(None)).half().save_pretrained(toy.path)
    for experts, name in zip(layers, names, strict=True):
        experts.__class__, experts.activate = Experts, ACTIVATIONS[name][1]
    return toy


def assert_each_activation_matters(model, case):
    for layer in model.base_model.model.model.layers:
        experts = layer.mlp.experts.get_base_layer()
        own, experts.activate = experts.activate, lambda gate, up: F.silu(gate) * up
        plain = score(model, case.prompt + case.continuation).logprobs
        experts.activate = own
        assert (plain - case.reference.logprobs).abs().max() > 10 * TOLERANCE


@pytest.mark.parametrize(
    "names", [("situ", "bare_situ"), ("silu_step", "swiglu_limit")], ids="+".join
)
def test_one_in_each_layer(tmp_path, names):
    toy = toy_with(names, tmp_path)
    assert_each_activation_matters(toy.model("fused"), toy.case("fused"))
    variables = {"TEST_ACTIVATIONS": json.dumps([ACTIVATIONS[name][0] for name in names])}
    paths = {"fused": toy.adapter_path("fused")}
    with start(toy.path, tmp_path, "interpret", variables, lora_paths=paths) as engine:
        assert "could not check" not in engine.log.read_text()
        assert_matches_peft(engine, [toy.case(None)])  # on SGLang's experts
        assert_matches_peft(engine, [toy.case("fused"), toy.case(None)])
