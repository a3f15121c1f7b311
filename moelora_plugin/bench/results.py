"""What `moelora bench` measures, and the JSON file that keeps it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from moelora_plugin.errors import SetupError

FORMAT = 1
# Each side is within 1e-2 of float32 in bfloat16, so they are within twice that of each other.
_MAX_DISAGREEMENT = 2e-2


@dataclass(frozen=True)
class LayerRow:
    preset: str
    rank: int
    routing: str
    adapters: int
    tokens: int
    base_us: float
    stock_us: float
    moelora_us: float
    adapter_read_us: float  # the batch's adapter bytes at the card's bandwidth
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
    base_ms: float
    shares: dict[str, float]  # stock, moelora, "moelora, no adapter" and limit


@dataclass(frozen=True)
class EngineFacts:
    gpu_bytes: int  # all that torch holds once the adapters are loaded
    load_seconds: float  # the median for one adapter
    adapter_effect: float  # the mean change in a prompt's logprobs


@dataclass(frozen=True)
class EngineRun:
    preset: str
    layers: int
    rank: int
    adapters: int
    repeats: int
    rows: list[EngineRow]
    facts: dict[str, EngineFacts]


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
        fields = asdict(self)
        rows = ",\n".join(f"  {json.dumps(row)}" for row in fields.pop("layer"))
        head = json.dumps({"format": FORMAT, **fields}, indent=1).removesuffix("\n}")
        return f'{head},\n "layer": [\n{rows}\n ]\n}}\n'

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            saved = json.loads(path.read_bytes())
            if saved["format"] != FORMAT:
                raise SetupError(
                    f"{str(path)!r} has format {saved['format']!r}, and this moelora reads "
                    f"{FORMAT}. Upgrade moelora."
                )
            if engine := saved["engine"]:
                rows = [EngineRow(**row) for row in engine["rows"]]
                facts = {name: EngineFacts(**one) for name, one in engine["facts"].items()}
                engine = EngineRun(**{**engine, "rows": rows, "facts": facts})
            layer = [LayerRow(**row) for row in saved["layer"]]
            return cls(saved["card"], saved["versions"], layer, engine)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise SetupError(
                f"{str(path)!r} is not a readable benchmark result ({error!r}). "
                "Give a file that `moelora bench --output` wrote."
            ) from error
