"""GLM-4 MoE, whose shared expert SGLang fuses into the routed ones, against PEFT."""

import copy
import json
from dataclasses import dataclass

import pytest
import torch
from parity import Toy, assert_matches_peft
from safetensors.torch import save_file
from sglang_engine import start

LAYOUTS = {
    "interpreted": {"mode": "interpret"},
    "tensor": {"tp_size": 2},
    "experts": {"tp_size": 2, "ep_size": 2},
}
BLOCK, RANK, ALPHA = "model.layers.1.mlp", 4, 6


@dataclass
class Factors:
    """A random adapter on projections of one block, which are given as (inputs, outputs)."""

    sizes: dict[str, tuple[int, int]]

    def __post_init__(self):
        torch.manual_seed(0)
        self.pairs = {
            name: (torch.randn(RANK, inputs) / inputs**0.5, torch.randn(outputs, RANK) / 6)
            for name, (inputs, outputs) in self.sizes.items()
        }

    def change(self, name):
        a, b = self.pairs[name]
        return ALPHA / RANK**0.5 * b @ a

    def write(self, folder):
        folder.mkdir()
        tensors = {
            f"base_model.model.{BLOCK}.{name}.lora_{side}.weight": factor
            for name, pair in self.pairs.items()
            for side, factor in zip("AB", pair, strict=True)
        }
        save_file(tensors, folder / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "use_rslora": True}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        return folder


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """With an adapter on the shared expert alone, whose gate and up are one projection."""
    toy = Toy("glm4_moe", tmp_path_factory.mktemp("toy"))
    shared = (merged := copy.deepcopy(toy.model(None))).get_submodule(f"{BLOCK}.shared_experts")
    width, hidden = shared.gate_proj.weight.shape
    first, down = "shared_experts.gate_up_proj", "shared_experts.down_proj"
    factors = Factors({first: (hidden, 2 * width), down: (width, hidden)})
    changes = *factors.change(first).chunk(2), factors.change(down)
    for part, change in zip(("gate", "up", "down"), changes, strict=True):
        shared.get_submodule(f"{part}_proj").weight.data += change
    toy.adopt("shared_only", factors, merged)
    return toy


@pytest.fixture(scope="module", params=LAYOUTS)
def engine(request, toy, tmp_path_factory):
    names = ("shared_and_routed", "shared_only", "per_expert")
    options = {"lora_paths": {name: toy.adapter_path(name) for name in names}}
    folder = tmp_path_factory.mktemp("engine")
    with start(toy.path, folder, **options, **LAYOUTS[request.param]) as engine:
        # Attention's and the routers alone, so the shared expert is fused.
        assert "for 2 MoE layers and 6 linear layers" in engine.log.read_text()
        yield engine


def test_factors_of_the_shared_expert_apply_to_its_place_in_the_list(toy, engine):
    names = (None, "shared_and_routed", "shared_only", "per_expert")
    assert_matches_peft(engine, [toy.case(name) for name in names])
    assert_matches_peft(engine, [toy.case(None)])


def test_factors_that_do_not_fit_it_are_refused(engine, tmp_path):
    gate, size = "shared_experts.gate_proj", (128, 96)
    cases = {
        "adapt the same weight": {gate: size, "shared_experts.gate_up_proj": (128, 192)},
        "maps 128 to 96": {gate: (128, 192)},
        "is for expert 8, but this model has 8": {"experts.8.gate_proj": size},
    }
    for index, (words, sizes) in enumerate(cases.items()):
        path = str(Factors(sizes).write(tmp_path / str(index)))
        succeeded, message = engine.call("load_lora_adapter", lora_name="bad", lora_path=path)
        assert not succeeded and words in message
