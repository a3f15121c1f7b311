"""What `inspect` found, as text and as JSON."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from tqdm import tqdm

from moelora_plugin.commands.inspect.coverage import Cell, Row
from moelora_plugin.terminal import printable, table

_COLUMNS = 7  # of projections in one table


@dataclass(frozen=True)
class ExpertSizes:
    experts: int
    hidden: int
    width: int


def _span(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return "-".join(dict.fromkeys(f"{value:.4g}" for value in (ordered[0], ordered[-1])))


def _cell_text(cell: Cell | None) -> str:
    if cell is None:
        return "."
    is_partial = cell.experts and cell.experts[0] < cell.experts[1]
    share = " ({}/{})".format(*cell.experts) if cell.experts and is_partial else ""
    return _span(cell.ranks) + share


def _coverage_text(rows: list[Row]) -> list[str]:
    names = list(dict.fromkeys(name for row in rows for name in row.projections))
    lines = []
    for start in range(0, len(names), _COLUMNS):
        shown = names[start : start + _COLUMNS]
        ranks = [[row.label, *(_cell_text(row.projections.get(n)) for n in shown)] for row in rows]
        cells = ([row.projections[n] for row in rows if n in row.projections] for n in shown)
        scales = [_span(scale for cell in column for scale in cell.scales) for column in cells]
        lines += ["", *table([["rank", *shown], *ranks, ["scale", *scales]])]
    return lines


def _bytes_text(size: int) -> str:
    return tqdm.format_sizeof(size, "iB", 1024).replace("k", "K") if size >= 1024 else f"{size}B"


@dataclass
class Report:
    adapter: str
    model: str | None = None
    family: str | None = None
    sizes: list[ExpertSizes] = field(default_factory=list)  # guesses, if there is no model
    layouts: dict[str, list[str]] = field(default_factory=dict)  # with the evidence for each
    coverage: list[Row] = field(default_factory=list)
    heads: list[str] = field(default_factory=list)
    extras: dict[str, list[str]] = field(default_factory=dict)
    dtype: str | None = None
    gpu_bytes: dict[str, int] | None = None
    warnings: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    refusal: str | None = None

    @property
    def will_load(self) -> bool | None:
        if self.refusal:
            return False
        return None if self.doubts or not self.model else True

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"sizes_are_guessed": not self.model, "will_load": self.will_load}

    def _facts(self) -> list[tuple[str, str]]:
        guessed = "" if self.model else " (guessed from the file)"
        facts = [("adapter", self.adapter)]
        facts += [("model", f"{self.model} ({self.family})")] if self.model else []
        for one in self.sizes:
            sizes = f"{one.experts}, of hidden size {one.hidden} and width {one.width}"
            facts.append(("experts", sizes + guessed))
        facts += [("layout", f"{name}: {'; '.join(why)}") for name, why in self.layouts.items()]
        if self.flags and not self.sizes and not self.layouts:
            facts.append(("layout", "plain LoRA, with no routed experts"))
        facts += [("heads", ", ".join(self.heads))] if self.heads else []
        facts += [("also", f"{kind}: {', '.join(where)}") for kind, where in self.extras.items()]
        if self.gpu_bytes:
            parts = (f"{_bytes_text(size)} {kind}" for kind, size in self.gpu_bytes.items())
            facts.append(("GPU bytes", f"{' + '.join(parts)}, in {self.dtype}{guessed}"))
        facts += [("variables", " ".join(self.variables))] if self.variables else []
        return facts + ([("flags", " ".join(self.flags))] if self.flags else [])

    def _verdict(self) -> str:
        if self.refusal:
            return f"WILL NOT LOAD: {self.refusal}"
        if self.will_load:
            return "OK: it will load, with the flags above."
        return f"UNKNOWN whether it will load. {' '.join(self.doubts)}"

    def as_text(self) -> str:
        closing = [*(f"Warning: {sentence}" for sentence in self.warnings), self._verdict()]
        lines = [*table(self._facts()), *_coverage_text(self.coverage), "", *closing]
        return "\n".join(map(printable, lines))
