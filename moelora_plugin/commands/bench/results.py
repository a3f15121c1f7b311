"""What `moelora bench` measures, and the JSON file that keeps it."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from moelora_plugin.commands.bench.bounds import Bytes, Count, Finite, Time, TimeOrZero
from moelora_plugin.commands.bench.effect import effect_faults
from moelora_plugin.commands.bench.swap.results import SwapRun
from moelora_plugin.errors import SetupError

FORMAT = 1
# Each side is within 1e-2 of float32 in bfloat16, so they are within twice that of each other.
_MAX_DISAGREEMENT = 2e-2
_MAX_FP8_DISAGREEMENT = 7e-2  # each side rounds its own activations to FP8
_MIN_LAYER_EFFECT = 10 * _MAX_DISAGREEMENT
_MIN_EXPERTS_MET = 0.5
NO_ADAPTER = "moelora, no adapter"
DEFAULT_BASE = "base, default graphs"
ENGINE_COLUMNS = ("stock", "moelora", "limit", NO_ADAPTER, "base", DEFAULT_BASE)
_FIRST_SCENARIO = "experts"  # kept under "engine"
# Fields that a file of this format may lack. They are written only when they hold something.
_OPTIONAL = frozenset(
    ("slots", "max_rank", "base", "added_ms", "experts_met", "setting", "scenarios", "failures")
).union(
    ("swap", "evictions", "peer", "plans_us", "adapter_effect", "spread", "serving"),
    ("start_seconds", "backend", "lowest_rank"),
)


def _require(names: tuple[str, ...], present: dict) -> None:
    if missing := [name for name in names if name not in present]:
        raise ValueError(f"No entry for {missing}")


@dataclass(frozen=True)
class LayerRow:
    preset: str
    rank: Count
    routing: str
    adapters: Count
    tokens: Count
    base_us: Time
    stock_us: Time
    moelora_us: Time
    adapter_read_us: TimeOrZero  # the batch's adapter bytes at the card's bandwidth
    error: float  # of moelora's output, relative to stock's
    slots: Count | None = None  # if not as many as the adapters need
    max_rank: Count | None = None  # if not `rank`
    base: str | None = None  # if not bf16
    peer: str | None = None  # on SGLang: the runner that is "stock"
    plans_us: dict[str, Time] = field(default_factory=dict)  # the peer's; "stock" is the fastest
    adapter_effect: float | None = None  # the base's distance from moelora's output

    @property
    def is_unadapted(self) -> bool:
        return self.adapter_effect is not None and not self.adapter_effect > _MIN_LAYER_EFFECT

    @property
    def agrees_with_stock(self) -> bool:
        return self.error < (_MAX_FP8_DISAGREEMENT if self.base == "fp8" else _MAX_DISAGREEMENT)

    @property
    def shares(self) -> dict[str, float]:
        """Of base speed."""
        return {
            "stock": self.base_us / self.stock_us,
            "moelora": self.base_us / self.moelora_us,
            "limit": self.base_us / (self.base_us + self.adapter_read_us),
        }


@dataclass(frozen=True)
class Serving:
    """What the clients saw. Times are in milliseconds."""

    tokens_per_second: Finite
    first_token_p50: Finite
    first_token_p99: Finite
    per_token_p50: Finite
    per_token_p99: Finite

    @classmethod
    def of(cls, throughput: float, first_tokens: list[float], per_token: list[float]) -> "Serving":
        return cls(throughput, *np.percentile([first_tokens, per_token], [50, 99], axis=1).T.flat)


@dataclass(frozen=True)
class EngineRow:
    """Each share is the median over repeats, against the faster base's turn in the same repeat."""

    case: str
    base_ms: Finite
    shares: dict[str, Finite]
    added_ms: dict[str, Finite] = field(default_factory=dict)  # "limit": by the adapter bytes
    spread: dict[str, list[Finite]] = field(default_factory=dict)  # the least and greatest share
    serving: dict[str, Serving] = field(default_factory=dict)  # medians over repeats

    def __post_init__(self) -> None:
        _require(("moelora",), self.shares)


@dataclass(frozen=True)
class EngineFacts:
    gpu_bytes: Bytes  # all that torch holds once the adapters are loaded
    adapter_effect: float  # the mean change in a prompt's logprobs
    experts_met: Finite | None = None  # by one prompt: the least share of any layer's
    start_seconds: Finite | None = None  # while the other engines start too
    backend: str | None = None  # that the host picked for the experts


@dataclass(frozen=True)
class LoadRow:
    """One adapter, from its file to the GPU."""

    engine: str
    tensors: Count
    file_bytes: Count
    seconds: Time  # the median
    peak_bytes: Bytes  # the most CPU memory added, beyond the mapped file; 0 if unknown


@dataclass(frozen=True)
class EngineRun:
    preset: str
    layers: Count
    rank: Count
    adapters: Count
    repeats: Count
    rows: Annotated[list[EngineRow], msgspec.Meta(min_length=1)]
    facts: dict[str, EngineFacts]
    loads: list[LoadRow]
    setting: str | None = None
    lowest_rank: Count | None = None  # if not all have `rank`

    def __post_init__(self) -> None:
        _require(("stock", "moelora") if "stock" in self.columns else ("moelora",), self.facts)
        for row in self.rows:
            _require(tuple(name for name in self.columns if name != "limit"), row.shares)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(name for name in ENGINE_COLUMNS if any(name in r.shares for r in self.rows))

    @property
    def title(self) -> str:
        ranks = f"ranks {self.lowest_rank} to" if self.lowest_rank else "rank"
        adapters = f"{self.adapters} adapters of {ranks} {self.rank}"
        return f"{self.preset}, {self.layers} layers, {adapters} {self.setting or 'on the experts'}"

    def faults(self) -> Iterator[str]:
        stock = self.facts["stock"].adapter_effect if "stock" in self.facts else None
        yield from effect_faults(self.facts["moelora"].adapter_effect, stock)
        for name, facts in self.facts.items():
            if facts.experts_met is not None and facts.experts_met < _MIN_EXPERTS_MET:
                yield f"a prompt meets only {facts.experts_met:.0%} of the {name} engine's experts"


def _without_empty_options(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: v for key, v in items if key not in _OPTIONAL or v not in (None, {}, [])}


@dataclass
class Results:
    card: str
    versions: dict[str, str]
    layer: list[LayerRow] = field(default_factory=list)
    engine: EngineRun | None = None
    scenarios: dict[str, EngineRun] = field(default_factory=dict)  # all but the first
    failures: list[str] = field(default_factory=list)  # what could not be measured
    swap: SwapRun | None = None

    @property
    def engine_runs(self) -> dict[str, EngineRun]:
        return ({_FIRST_SCENARIO: self.engine} if self.engine else {}) | self.scenarios

    def set_engine_run(self, scenario: str, run: EngineRun) -> None:
        if scenario == _FIRST_SCENARIO:
            self.engine = run
        else:
            self.scenarios[scenario] = run

    def faults(self) -> list[str]:
        """Missing figures, and signs that something else was timed than was meant."""
        wrong_rows = [row for row in self.layer if not row.agrees_with_stock]
        runs = self.engine_runs.items()
        return [
            *self.failures,
            *(f"the result differs from stock's in {row}" for row in wrong_rows),
            *(f"adapters hardly move the result in {r}" for r in self.layer if r.is_unadapted),
            *(f"in scenario {name}, {fault}" for name, run in runs for fault in run.faults()),
            *(f"in level swap, {fault}" for fault in (self.swap.faults() if self.swap else ())),
        ]

    def to_json(self) -> str:
        """One line for each layer row, so that a file of hundreds stays readable."""
        saved = asdict(self, dict_factory=_without_empty_options)
        rows = ",\n".join(f"  {json.dumps(row)}" for row in saved.pop("layer"))
        head = json.dumps({"format": FORMAT, **saved}, indent=1).removesuffix("\n}")
        return f'{head},\n "layer": [\n{rows}\n ]\n}}\n'

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            saved = json.loads(path.read_bytes())
            _require(("format",), saved)
            if msgspec.convert(saved["format"], int, strict=False) != FORMAT:
                raise SetupError(
                    f"{str(path)!r} has format {saved['format']!r}, and this moelora reads "
                    f"{FORMAT}. Upgrade moelora."
                )
            _require(tuple(one.name for one in fields(cls) if one.name not in _OPTIONAL), saved)
            return msgspec.convert(saved, cls)
        except (OSError, ValueError, TypeError, RecursionError, msgspec.ValidationError) as error:
            raise SetupError(
                f"{str(path)!r} is not a readable benchmark result ({error}). "
                "Give a file that `moelora bench --output` wrote."
            ) from error
