"""What the engine benchmark can measure, and the engines that each scenario needs."""

from dataclasses import dataclass, replace
from pathlib import Path

from moelora_plugin.bench.presets import GPT_OSS_TRUNK, PRESETS, SLOTS, Model

_ELEMENT_BYTES = 2
_LARGE_MAX_RANK = 64
_GPT_OSS_RANK = 32
_KV_CACHE_TOKENS = 20480  # more than any case holds at once

DESCRIPTIONS = {
    "experts": "on the experts",
    "attention": "on experts and attention",
    "max-rank-64": "on experts and attention, under --max-lora-rank 64",
    "fp8": "on experts and attention, FP8 base",
    "gpt-oss": "on experts and attention, MXFP4 base",
    "gpt-oss-experts": "on the experts, MXFP4 base",
    "tuned-base": "on experts and attention, tuned GEMMs in the base engine only",
    "tuned-all": "on experts and attention, tuned GEMMs in every engine",
}


@dataclass(frozen=True)
class Case:
    name: str
    requests: int
    prompt: int
    # To decode: the steps between these two counts of new tokens are timed.
    lengths: tuple[int, int] | None = None

    @property
    def rounds(self) -> int:
        """In each repeat. These turns are so short that the CPU's jitter shows."""
        return 4 if self.requests == 1 or not self.lengths else 1


CASES = (
    *(Case(f"decode, batch {size}", size, 32, (8, 72)) for size in (1, 8, 32, 128)),
    Case("prefill, 8192 tokens", 8, 1024),
)


@dataclass(frozen=True)
class Adapter:
    model: Model
    rank: int
    on_attention: bool

    def _bytes(self, experts: float) -> float:
        elements = experts * self.model.preset.adapter_elements(self.rank)
        elements += self.on_attention * self.model.attention_elements(self.rank)
        return self.model.layers * elements * _ELEMENT_BYTES

    @property
    def size(self) -> float:
        return self._bytes(self.model.preset.experts)

    def bytes_read(self, case: Case) -> float:
        """In one step: each (adapter, expert) that uniform routing should meet."""
        preset, adapters = self.model.preset, min(SLOTS, case.requests)
        tokens_each = case.requests * (1 if case.lengths else case.prompt) / adapters
        met = preset.experts * (1 - (1 - preset.top_k / preset.experts) ** tokens_each)
        return adapters * self._bytes(met)


@dataclass(frozen=True)
class EngineSpec:
    """Scenarios that ask for equal specs share one engine."""

    kind: str  # "base", "stock" or "moelora"
    model: Model
    cases: tuple[Case, ...]
    adapter: Adapter | None = None
    max_rank: int = 0
    tuned_folder: Path | None = None

    @property
    def kv_cache_bytes(self) -> int:
        trunk = self.model.trunk
        token_elements = 2 * self.model.layers * trunk.kv_heads * trunk.head_size
        return _KV_CACHE_TOKENS * token_elements * _ELEMENT_BYTES

    @property
    def pool_bytes(self) -> float | None:
        """Under a rank limit above its adapters', moelora's pool is held to what they need."""
        if self.kind == "moelora" and self.adapter and self.max_rank > self.adapter.rank:
            return 1.05 * SLOTS * self.adapter.size
        return None


@dataclass(frozen=True)
class Pairing:
    """One LoRA engine of a scenario, and the engine that it alternates with."""

    scenario: str
    contender: EngineSpec
    base: EngineSpec | None  # None: base requests in the contender itself

    @property
    def engines(self) -> list[EngineSpec]:
        return [self.base, self.contender] if self.base else [self.contender]

    def for_stock(self) -> "Pairing":
        return replace(self, contender=replace(self.contender, kind="stock"))


def pairing(
    scenario: str,
    model: Model,
    rank: int,
    cases: tuple[Case, ...] = CASES,
    tuned_folder: Path | None = None,
) -> Pairing:
    """moelora's. The base of a quantised one would run other kernels in an engine of its own."""
    if scenario == "fp8":
        model = replace(model, base="fp8")
    adapter = Adapter(model, rank, on_attention=not scenario.endswith("experts"))
    max_rank = max(rank, _LARGE_MAX_RANK) if scenario == "max-rank-64" else rank
    contender = EngineSpec(
        "moelora",
        model,
        cases,
        adapter,
        max_rank,
        tuned_folder if scenario == "tuned-all" else None,
    )
    folder = tuned_folder if scenario.startswith("tuned") else None
    base = EngineSpec("base", model, cases, tuned_folder=folder) if model.base == "bf16" else None
    return Pairing(scenario, contender, base)


def pairings(
    scenarios: list[str],
    without_stock: list[str],
    preset: str,
    layers: int | None,
    rank: int,
    tuned_folder: Path | None,
) -> list[Pairing]:
    model = Model(preset, PRESETS[preset], layers or PRESETS[preset].engine_layers)
    name, trunk = "gpt-oss-20b", GPT_OSS_TRUNK
    gpt_oss = Model(name, PRESETS[name], layers or trunk.depth, trunk, "mxfp4")
    gpt_oss_cases = tuple(case for case in CASES if case.requests in (8, 32))
    ours = [
        pairing(scenario, gpt_oss, _GPT_OSS_RANK, gpt_oss_cases)
        if scenario.startswith("gpt-oss")
        else pairing(scenario, model, rank, CASES, tuned_folder)
        for scenario in dict.fromkeys(scenarios)
    ]
    return ours + [one.for_stock() for one in ours if one.scenario not in without_stock]
