"""Random expert adapters, and each trainer's way of saving them. Shares no code with moelora."""

import json
import random
import re
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file

PREFIX = "base_model.model."


@dataclass(frozen=True)
class Base:
    """A base model's MoE layers."""

    experts: int = 4
    hidden: int = 24
    width: int = 10
    family: str = "qwen3_moe"
    layers: int = 2
    block: str = "model.layers.{}.mlp"
    may_be_saved_inputs_first: bool = False

    @property
    def gated(self):
        return self.family != "nemotron_h"

    def join(self, gate, up, gate_first=False):
        """Along the rows, as the base model's gate_up has them, or as Megatron does."""
        if self.family == "gpt_oss" and not gate_first:
            return torch.stack([gate, up], 1).flatten(0, 1)
        return torch.cat([gate, up])


@dataclass
class Trained:
    base: Base
    rank: int
    alpha: float
    rslora: bool
    # (layer, expert, "gate" or "up" or "down") -> (A, B)
    factors: dict = field(default_factory=dict)

    def deltas(self):
        power = 0.5 if self.rslora else 1
        return {
            key: self.alpha / len(a) ** power * b.double() @ a.double()
            for key, (a, b) in self.factors.items()
        }

    def layers(self):
        return sorted({layer for layer, _, _ in self.factors})

    def stacks(self, layer, fuse, gate_first=False):
        """projection -> (A [E, r, in], B [E, out, r]). `fuse` makes one of gate and up."""
        found = {}
        for name in ("gate", "up", "down"):
            pairs = [self.factors.get((layer, e, name)) for e in range(self.base.experts)]
            if pairs[0]:
                found[name] = tuple(map(torch.stack, zip(*pairs, strict=True)))
        if fuse and "gate" in found:
            (a, gate), (_, up) = found.pop("gate"), found.pop("up")
            rows = [self.base.join(*pair, gate_first) for pair in zip(gate, up, strict=True)]
            found = {"gate_up": (a, torch.stack(rows)), **found}
        return found


def train(base, seed=0, *, one_a=False, shared=False, uneven=False, partial=False, dtype=None):
    """Options: gate and up have `one_a`; experts have a `shared` outer factor; ranks and presence
    are `uneven` between experts; a `partial` adapter leaves out layers and projections."""
    pick, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    trained = Trained(base, pick.randint(2, 5), pick.choice([2, 3, 4.5]), pick.random() < 0.3)
    first = ["gate", "up"] if base.gated else ["up"]
    groups = [*([first] if one_a else [[name] for name in first]), ["down"]]
    places = [(layer, names) for layer in range(base.layers) for names in groups]

    def draw(*size):
        values = torch.randn(size, generator=generator) * size[1] ** -0.5
        return values.to(dtype or torch.float32)

    for layer, names in pick.sample(places, pick.randint(1, len(places))) if partial else places:
        inputs, outputs = (base.hidden, base.width)[:: -1 if names == ["down"] else 1]
        rank = pick.randint(1, 6) if partial else trained.rank
        shared_a, shared_b = draw(rank, inputs), draw(outputs, rank) / 2
        experts = range(base.experts)
        for expert in pick.sample(experts, pick.randint(1, len(experts))) if uneven else experts:
            rank = pick.randint(1, 6) if uneven else rank
            a = shared_a if shared and names != ["down"] else draw(rank, inputs)
            for name in names:
                b = shared_b if shared and name == "down" else draw(outputs, rank) / 2
                trained.factors[layer, expert, name] = a, b
    return trained


class Saved:
    def __init__(self, trained, **fields):
        self.tensors = {}
        self.config = {
            "peft_type": "LORA",
            "r": trained.rank,
            "lora_alpha": trained.alpha,
            "use_rslora": trained.rslora,
            "rank_pattern": {},
            **fields,
        }

    def add(self, module, a, b, rank=None, pattern=None):
        for side, factor in (("A", a), ("B", b)):
            if factor is not None:
                self.tensors[f"{PREFIX}{module}.lora_{side}.weight"] = factor.contiguous().clone()
        if rank not in (None, self.config["r"]):
            self.config["rank_pattern"][pattern or module] = rank

    def rename(self, pattern, replacement):
        """Every name, in the tensors and the config."""
        self.tensors = {re.sub(pattern, replacement, k): v for k, v in self.tensors.items()}
        ranks = self.config["rank_pattern"]
        self.config["rank_pattern"] = {re.sub(pattern, replacement, k): v for k, v in ranks.items()}
        return self

    def write(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        save_file(self.tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(self.config))
        return folder


def per_expert(trained, names=None):
    saved = Saved(trained)
    for (layer, expert, name), (a, b) in trained.factors.items():
        leaf = names[name] if names else f"{name}_proj"
        saved.add(f"{trained.base.block.format(layer)}.experts.{expert}.{leaf}", a, b, len(a))
    return saved


def unsloth_4bit(trained):
    saved = Saved(trained)
    for layer in trained.layers():
        for name, (a, b) in trained.stacks(layer, fuse=True).items():
            for expert in range(trained.base.experts):
                module = f"{trained.base.block.format(layer)}.experts.{name}_projs.{expert}"
                saved.add(module, a[expert], b[expert], a.shape[1])
    return saved


def fused(trained, *, swapped=False, grouped=False, gate_first=False, **fields):
    saved = Saved(trained, target_parameters=[], **fields)
    for layer in trained.layers():
        experts = f"{trained.base.block.format(layer)}.experts"
        stacks = trained.stacks(layer, True, gate_first)
        for depth, (name, (a, b)) in enumerate(reversed(stacks.items())):
            rank, count = a.shape[1], len(a)
            if swapped:
                a, b = b.mT, a.mT
            order = [(e, j) for e in range(count) for j in range(rank)]
            if not grouped:
                order.sort(key=lambda place: place[::-1])
            columns = torch.stack([b[e, :, j] for e, j in order], 1)
            parameter = f"{experts}.{name}_proj"
            saved.add(experts + ".base_layer" * depth, torch.cat([*a]), columns, rank, parameter)
            saved.config["target_parameters"].append(parameter)
    return saved


def swift_gate_up(trained):
    """ms-swift's Megatron export for GPT-OSS, Llama 4 and Qwen3-VL."""
    saved = Saved(trained, peft_version="0.22.0")
    for layer in trained.layers():
        for name, (a, b) in trained.stacks(layer, fuse=True, gate_first=True).items():
            for expert in range(trained.base.experts):
                module = f"{trained.base.block.format(layer)}.experts.{expert}.{name}_proj"
                saved.add(module, a[expert], b[expert], a.shape[1])
    return saved


def bridge_stacked(trained, gate_first=False):
    saved = Saved(trained)
    for layer in trained.layers():
        for name, (a, b) in trained.stacks(layer, True, gate_first).items():
            saved.add(f"{trained.base.block.format(layer)}.experts.{name}_proj", a, b, a.shape[1])
    return saved


def bridge_shared_outer(trained):
    saved = Saved(trained)
    for layer in trained.layers():
        experts = f"{trained.base.block.format(layer)}.experts"
        for name, (a, b) in trained.stacks(layer, fuse=False).items():
            once, rank = f"{experts}.{name}_proj", a.shape[1]
            saved.add(once, *((None, b[:1]) if name == "down" else (a[:1], None, rank)))
            for e in range(len(a)):
                own = (a[e], None, rank) if name == "down" else (None, b[e])
                saved.add(f"{experts}.{e}.{name}_proj", *own)
    return saved


def tinker(trained):
    saved, gated = Saved(trained), trained.base.gated
    names = {"gate": "w1", "up": "w3" if gated else "w1", "down": "w2"}
    for layer in trained.layers():
        experts = f"{trained.base.block.format(layer)}.experts"
        for name, (a, b) in trained.stacks(layer, fuse=False).items():
            pair = (a, b[:1]) if name == "down" else (a[:1], b)
            saved.add(f"{experts}.{names[name]}", *pair, a.shape[1])
        if not gated:
            saved.add(f"{experts}.w3", torch.empty(0), torch.empty(0))
    return saved


def peft_fields(trained, version="0.22.0"):
    """For `fused`, as PEFT 0.19.1 and later would save this model."""
    return {"peft_version": version, "swapped": trained.base.family.startswith("llama4")}


def nested_marker(packing):
    """What Unsloth leaves if it cannot rewrite the config after PEFT has saved it."""
    parameters = {name: {"lora_B_layout": packing} for name in ("gate_up_proj", "down_proj")}
    details = {
        "lora_A_layout": "grouped_by_expert",
        "lora_B_layout": packing,
        "parameters": parameters,
    }
    return {"auto_mapping": {"unsloth_fixed": True, "unsloth_fused_expert_lora": details}}


BRIDGE_FIELDS = {
    "auto_mapping": None,
    "fan_in_fan_out": False,
    "inference_mode": True,
    "init_lora_weights": True,
}
AUTOMODEL_FIELDS = {"task_type": "CAUSAL_LM", "bias": "none", "target_modules": []}
UNSLOTH_FIELDS = {"auto_mapping": {"unsloth_fixed": True}}
MIXTRAL_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}

_ONE_A = {"one_a": True}
# name -> (what it can hold, as options of `train`; its writer)
TRAINERS = {
    "peft_per_expert": ({"uneven": True}, per_expert),
    "ms_swift": (_ONE_A, per_expert),
    "ms_swift_gate_up": (_ONE_A, swift_gate_up),
    "tinker_converted": ({"shared": True}, per_expert),
    "tinker": ({"shared": True}, tinker),
    "bridge_stacked": (_ONE_A, bridge_stacked),
    "bridge_shared_outer": ({"shared": True}, bridge_shared_outer),
    "bridge_0.6": (
        _ONE_A,
        lambda t: fused(t, swapped=True, grouped=True, gate_first=True, **BRIDGE_FIELDS),
    ),
    "bridge_0.8": (_ONE_A, lambda t: fused(t, **BRIDGE_FIELDS)),
    "nemo_swapped": (_ONE_A, lambda t: fused(t, swapped=True, **AUTOMODEL_FIELDS)),
    "axolotl": (_ONE_A, lambda t: fused(t, **peft_fields(t, "0.19.1"))),
    "unsloth_unmarked": (
        _ONE_A,
        lambda t: fused(t, swapped=True, grouped=True, peft_version="0.18.1", **UNSLOTH_FIELDS),
    ),
    "unsloth_grouped": (
        _ONE_A,
        lambda t: fused(t, grouped=True, lora_B_layout="grouped_by_expert", **peft_fields(t)),
    ),
    "unsloth_rank_major": (
        _ONE_A,
        lambda t: fused(t, lora_B_layout="rank_major", **UNSLOTH_FIELDS, **peft_fields(t)),
    ),
    "unsloth_nested": (_ONE_A, lambda t: fused(t, **nested_marker("rank_major"), **peft_fields(t))),
    "unsloth_4bit": (_ONE_A, unsloth_4bit),
}


def trained_by(trainer, base, seed=0, **options):
    """(the adapter, its saved form)"""
    holds, write = TRAINERS[trainer]
    trained = train(base, seed, **holds, **options)
    return trained, write(trained)
