"""The engines and adapters of the level, and their sizes."""

from dataclasses import dataclass, replace

from moelora_plugin.commands.bench.engine.scenarios import Adapter
from moelora_plugin.commands.bench.presets import PRESETS, SLOTS, Model
from moelora_plugin.commands.bench.swap.traffic import Traffic

RANK = 16  # of the standard adapter
MAX_RANK = 64
MAX_LORAS = 64
SCORED_TOKENS = 64  # of the prompt that shows an adapter's effect
_STANDARD = Model("qwen3-30b-a3b", PRESETS["qwen3-30b-a3b"], 24)
_STANDARD_POOL_BYTES = 7 * 2**30
_BLOCK_TOKENS = 16


def adapter_bytes(model: Model, rank: int) -> int:
    """Per expert and on attention, with an A of its own for each projection."""
    model = replace(model, preset=replace(model.preset, gpt_oss_style=False))
    return int(Adapter(model, rank, on_attention=True).size)


@dataclass(frozen=True)
class Decoding:
    """The requests that run while an adapter loads."""

    requests: int = 8
    prompt: int = 32
    length: int = 4096  # with the prompt; they are stopped long before
    quiet_steps: int = 256  # before the load, for the floor
    settling_steps: int = 32  # before those, and after the load, when its copy may still follow


@dataclass(frozen=True)
class Setup:
    """One engine."""

    kind: str  # "stock" or "moelora"
    model: Model
    max_loras: int
    max_rank: int
    cpu_adapters: int
    requests: int  # at once
    length: int
    pool_bytes: int | None = None
    peer: str | None = None  # on SGLang: the runner of its stock LoRA
    has_metrics: bool = False  # on SGLang, where only they show the pool

    @property
    def cpu_bytes(self) -> int:
        """So that no adapter is dropped and read again, whatever the machine's memory."""
        return 2 * self.cpu_adapters * adapter_bytes(self.model, self.max_rank)

    @property
    def kv_cache_bytes(self) -> int:
        """So that no request waits for blocks. vLLM rounds each up, and keeps one for padding."""
        trunk, tokens = self.model.trunk, self.requests * (self.length + 2 * _BLOCK_TOKENS)
        return tokens * 2 * self.model.layers * trunk.kv_heads * trunk.head_size * 2

    @property
    def gpu_bytes(self) -> int:
        """Weights, adapters and the KV cache."""
        model, preset = self.model, self.model.preset
        layer = 3 * preset.experts * preset.hidden * preset.width
        layer += sum(inputs * outputs for inputs, outputs in model.attention_sizes.values())
        weights = 2 * (model.layers * layer + 2 * model.vocabulary * preset.hidden)
        adapters = self.pool_bytes or self.max_loras * adapter_bytes(model, self.max_rank)
        return weights + adapters + self.kv_cache_bytes


@dataclass(frozen=True)
class Plan:
    model: Model
    zipf_layers: int
    repeats: int
    decoding: Decoding
    traffic: Traffic
    peer: str | None = None  # as in `Setup`

    @property
    def zipf_model(self) -> Model:
        return replace(self.model, layers=self.zipf_layers)

    @property
    def pool_bytes(self) -> int:
        """7 GiB on the standard model, and as many adapters' worth on any other."""
        ours, standard = (adapter_bytes(model, RANK) for model in (self.model, _STANDARD))
        return _STANDARD_POOL_BYTES * ours // standard

    @property
    def stall_setups(self) -> list[Setup]:
        """Stock has just the slots that it needs here, so that its load writes no padding."""
        batch = self.decoding.requests, self.decoding.length
        if self.peer:
            alike = self.model, SLOTS, RANK, SLOTS, *batch, None, self.peer
            return [Setup(kind, *alike) for kind in ("stock", "moelora")]
        return [Setup("stock", self.model, 2, RANK, MAX_LORAS, *batch), self.residency_setup]

    @property
    def residency_setup(self) -> Setup:
        sizes = MAX_LORAS, MAX_RANK, MAX_LORAS, self.decoding.requests, self.decoding.length
        return Setup("moelora", self.model, *sizes, self.pool_bytes, self.peer, True)

    @property
    def zipf_setups(self) -> list[Setup]:
        """The pool is as large as stock's slots, and both hold every adapter on the host."""
        model, traffic = self.zipf_model, self.traffic
        length = max(traffic.longest, SCORED_TOKENS + 1)
        alike = max(MAX_LORAS, traffic.adapters), traffic.clients, length
        budget = SLOTS * adapter_bytes(model, MAX_RANK)
        return [
            Setup("stock", model, SLOTS, MAX_RANK, *alike, None, self.peer, True),
            Setup("moelora", model, MAX_LORAS, MAX_RANK, *alike, budget, self.peer, True),
        ]


def standard(preset: str, layers: int | None, zipf_layers: int | None, repeats: int) -> Plan:
    """At full depth, the Zipf part's adapters would take 95 GiB of CPU memory in each engine."""
    model = Model(preset, PRESETS[preset], layers or PRESETS[preset].engine_layers)
    return Plan(model, zipf_layers or max(1, model.layers // 3), repeats, Decoding(), Traffic())
