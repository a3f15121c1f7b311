"""What the engine benchmark can measure, and the engines that each scenario needs."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

from moelora_plugin.commands.bench.engine.cases import CASES, Case
from moelora_plugin.commands.bench.presets import (
    GPT_OSS_TRUNK,
    PRESETS,
    SGLANG_PRESETS,
    SLOTS,
    Model,
)
from moelora_plugin.commands.bench.results import DEFAULT_BASE

_ELEMENT_BYTES = 2
_LARGE_MAX_RANK = 64
_MIXED_RANKS = (8, 16, 32)

DESCRIPTIONS = {
    "experts": "on the experts",
    "attention": "on experts and attention",
    "max-rank-64": "on experts and attention, under --max-lora-rank 64",
    "fp8": "on experts and attention, FP8 base",
    "block-fp8": "on experts and attention, block FP8 base",
    "block-fp8-8bit": "on experts, in 8 bits, and attention, block FP8 base",
    "int4": "on experts and attention, base with INT4 experts",
    "gpt-oss": "on experts and attention, MXFP4 base",
    "gpt-oss-experts": "on the experts, MXFP4 base",
    "tuned-base": "on experts and attention, tuned GEMMs in the base engine only",
    "tuned-all": "on experts and attention, tuned GEMMs in every engine",
}


@dataclass(frozen=True)
class Adapter:
    model: Model
    rank: int
    on_attention: bool

    def _bytes(self, experts: float, expert_bits: int = 16) -> float:
        elements = experts * self.model.preset.adapter_elements(self.rank) * expert_bits / 16
        elements += self.on_attention * self.model.attention_elements(self.rank)
        return self.model.layers * elements * _ELEMENT_BYTES

    @property
    def size(self) -> float:
        return self._bytes(self.model.preset.experts)

    def bytes_read(self, tokens: float, expert_bits: int = 16) -> float:
        """In a step with so many of its tokens: each expert that uniform routing should meet."""
        preset = self.model.preset
        met = preset.experts * (1 - (1 - preset.top_k / preset.experts) ** tokens)
        return self._bytes(met, expert_bits)


@dataclass(frozen=True)
class EngineSpec:
    """Scenarios that ask for equal specs share one engine."""

    kind: str  # "base", DEFAULT_BASE, "stock" or "moelora"
    model: Model
    cases: tuple[Case, ...]
    adapters: tuple[Adapter, ...] = ()
    max_rank: int = 0
    tuned_folder: Path | None = None
    expert_bits: int = 16
    host: str = "vllm"
    peer: str = ""  # SGLang's runner, for its stock LoRA

    @property
    def adapter(self) -> Adapter | None:
        return self.adapters[0] if self.adapters else None

    @property
    def kv_cache_tokens(self) -> int:
        """More than any case holds at once."""
        held = (
            one.clients * (one.prompt + one.new_tokens) * (1.05 + one.sigma) for one in self.cases
        )
        return max(1024, round(max(held)))

    @property
    def kv_cache_bytes(self) -> int:
        trunk = self.model.trunk
        token_elements = 2 * self.model.layers * trunk.kv_heads * trunk.head_size
        return self.kv_cache_tokens * token_elements * _ELEMENT_BYTES

    @property
    def pool_bytes(self) -> float | None:
        """Under a rank limit above its adapters', moelora's pool is held to what they need."""
        if self.kind == "moelora" and any(self.max_rank > one.rank for one in self.adapters):
            return 1.05 * sum(one.size for one in self.adapters)
        return None

    def bytes_read(self, case: Case) -> float:
        """Of the adapters, in one decode step."""
        used = self.adapters[: case.requests]
        return sum(one.bytes_read(case.requests / len(used), self.expert_bits) for one in used)


@dataclass(frozen=True)
class Pairing:
    """One engine of a scenario, and the engine without LoRA that it alternates with."""

    scenario: str
    contender: EngineSpec
    base: EngineSpec

    @property
    def engines(self) -> list[EngineSpec]:
        return [self.base, self.contender]

    def for_stock(self) -> "Pairing":
        return replace(self, contender=replace(self.contender, kind="stock", expert_bits=16))

    def on_sglang(self, peer: str) -> "Pairing":
        contender, base = (
            replace(one, host="sglang", peer=peer) for one in (self.contender, self.base)
        )
        return Pairing(self.scenario, contender, base)

    def for_default_base(self) -> "Pairing":
        return replace(self, contender=replace(self.base, kind=DEFAULT_BASE))


def pairing(
    scenario: str,
    model: Model,
    rank: int,
    cases: tuple[Case, ...] = CASES,
    tuned_folder: Path | None = None,
) -> Pairing:
    """moelora's."""
    if "fp8" in scenario or scenario == "int4":
        model = replace(model, base=scenario.removesuffix("-8bit"))
    ranks = itertools.cycle(_MIXED_RANKS if scenario.startswith("block-fp8") else [rank])
    on_attention = not scenario.endswith("experts")
    adapters = tuple(Adapter(model, next(ranks), on_attention) for _ in range(SLOTS))
    least_limit = _LARGE_MAX_RANK if scenario == "max-rank-64" else 0
    contender = EngineSpec(
        "moelora",
        model,
        cases,
        adapters,
        max(least_limit, *(one.rank for one in adapters)),
        tuned_folder if scenario == "tuned-all" else None,
        8 if scenario.endswith("-8bit") else 16,
    )
    folder = tuned_folder if scenario.startswith("tuned") else None
    return Pairing(scenario, contender, EngineSpec("base", model, cases, tuned_folder=folder))


def pairings(
    scenarios: list[str],
    without_stock: list[str],
    preset: str,
    layers: int | None,
    rank: int,
    tuned_folder: Path | None,
    peer: str | None = None,
) -> list[Pairing]:
    """With a `peer`, on SGLang."""
    shape = (PRESETS | SGLANG_PRESETS)[preset]
    model = Model(preset, shape, layers or shape.engine_layers)
    name, trunk = "gpt-oss-20b", GPT_OSS_TRUNK
    gpt_oss = Model(name, PRESETS[name], layers or trunk.depth, trunk, "mxfp4")
    ours = [
        pairing(scenario, gpt_oss, rank)
        if scenario.startswith("gpt-oss")
        else pairing(scenario, model, rank, CASES, tuned_folder)
        for scenario in dict.fromkeys(scenarios)
    ]
    stock = [one.for_stock() for one in ours if one.scenario not in without_stock]
    if peer:  # its base keeps its own graphs
        return [one.on_sglang(peer) for one in (*ours, *stock)]
    return [*ours, *(one.for_default_base() for one in ours), *stock]
