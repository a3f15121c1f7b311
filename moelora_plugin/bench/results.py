"""What `moelora bench` measures, and the JSON file that keeps it."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Annotated

import msgspec

from moelora_plugin.errors import SetupError

FORMAT = 1
# Each side is within 1e-2 of float32 in bfloat16, so they are within twice that of each other.
_MAX_DISAGREEMENT = 2e-2
ENGINE_COLUMNS = ("stock", "moelora", "limit", "moelora, no adapter")

# What a loaded file must hold. The bounds keep out infinity, NaN and division by zero.
Count = Annotated[int, msgspec.Meta(gt=0, lt=2**62)]
Bytes = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
Time = Annotated[float, msgspec.Meta(ge=1e-3, lt=1e12)]
TimeOrZero = Annotated[float, msgspec.Meta(ge=0, lt=1e12)]
Finite = Annotated[float, msgspec.Meta(gt=-1e12, lt=1e12)]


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

    @property
    def shares(self) -> dict[str, float]:
        """Of base speed."""
        return {
            "stock": self.base_us / self.stock_us,
            "moelora": self.base_us / self.moelora_us,
            "limit": self.base_us / (self.base_us + self.adapter_read_us),
        }


@dataclass(frozen=True)
class EngineRow:
    """Each share is the median over repeats, against the base engine's turn in the same repeat."""

    case: str
    base_ms: Finite
    shares: dict[str, Finite]

    def __post_init__(self) -> None:
        _require(ENGINE_COLUMNS, self.shares)


@dataclass(frozen=True)
class EngineFacts:
    gpu_bytes: Bytes  # all that torch holds once the adapters are loaded
    adapter_effect: float  # the mean change in a prompt's logprobs


@dataclass(frozen=True)
class LoadRow:
    """One adapter, from its file to the GPU."""

    engine: str
    tensors: Count
    file_bytes: Count
    seconds: Time  # the median
    peak_bytes: Bytes  # the most host memory added, beyond the mapped file; 0 if unknown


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

    def __post_init__(self) -> None:
        _require(("stock", "moelora"), self.facts)


@dataclass
class Results:
    card: str
    versions: dict[str, str]
    layer: list[LayerRow] = field(default_factory=list)
    engine: EngineRun | None = None

    def faults(self) -> list[str]:
        """Signs that moelora was timed while it computed something else than stock did."""
        found = [
            f"the result differs from stock's in {row}"
            for row in self.layer
            if not row.error < _MAX_DISAGREEMENT
        ]
        if self.engine:
            ours, stock = (self.engine.facts[name].adapter_effect for name in ("moelora", "stock"))
            if not (stock > 0 and 0.5 < ours / stock < 2):
                found.append(f"an adapter moves logprobs by {ours}, but by {stock} under stock")
        return found

    def to_json(self) -> str:
        """One line for each layer row, so that a file of hundreds stays readable."""
        saved = asdict(self)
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
            _require(tuple(one.name for one in fields(cls)), saved)
            return msgspec.convert(saved, cls)
        except (OSError, ValueError, TypeError, RecursionError, msgspec.ValidationError) as error:
            raise SetupError(
                f"{str(path)!r} is not a readable benchmark result ({error}). "
                "Give a file that `moelora bench --output` wrote."
            ) from error
