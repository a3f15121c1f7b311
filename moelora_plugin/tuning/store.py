"""Tuned plans on disk: one file for each card, layer shape, dtype and rank limit."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from moelora_kernels.launch.tiles import FusedPlan, GemvPlan, Plan, StagedPlan
from moelora_plugin import atomic
from moelora_plugin.tuning.query import PlanQuery
from moelora_plugin.tuning.space import is_allowed

FORMAT = 1
_MAX_BYTES = 2**20


@dataclass(frozen=True)
class Entry:
    """The plan for batches of up to a number of tokens."""

    microseconds: float
    rule_microseconds: float  # of the plan that serves with no file, timed in turns with this one
    staged: StagedPlan | None = None
    fused: FusedPlan | None = None
    gemv: GemvPlan | None = None

    def __post_init__(self) -> None:
        if [self.staged, self.fused, self.gemv].count(None) != 2:
            raise ValueError('Expected one of "staged", "fused" and "gemv"')

    @property
    def plan(self) -> Plan:
        return self.staged or self.fused or self.gemv  # type: ignore[return-value]

    @classmethod
    def of(cls, plan: Plan, microseconds: float, rule_microseconds: float) -> "Entry":
        times = round(microseconds, 1), round(rule_microseconds, 1)
        if isinstance(plan, StagedPlan):
            return cls(*times, staged=plan)
        if isinstance(plan, GemvPlan):
            return cls(*times, gemv=plan)
        assert isinstance(plan, FusedPlan)  # the sorted form serves only layers that are not tuned
        return cls(*times, fused=plan)


class DamagedFileError(Exception):
    pass


def card_folder(card_name: str) -> str:
    return re.sub(r"\W+", "_", card_name)


def relative_path(query: PlanQuery) -> Path:
    shape, activation = query.shape, query.shape.activation
    gate = "interleaved" if activation.interleaved else "gated" if activation.gated else "ungated"
    sizes = f"e{shape.experts}-k{shape.top_k}-h{shape.hidden}-w{shape.width}"
    dtype = str(shape.dtype).removeprefix("torch.")
    dtype += "" if shape.weights == "plain" else f"-{shape.weights}"
    card = card_folder(query.card.name)
    return Path(card, f"{sizes}-{gate}-{dtype}-r{query.max_rank}.json")


def read_json(path: Path) -> dict:
    """Of a file in this format's version. Raises DamagedFileError for any other."""
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            raise ValueError("it is no small, plain file")
        saved = json.loads(path.read_bytes())
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise ValueError(f"it is not in format {FORMAT}, which this moelora reads")
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedFileError(str(error)) from error
    return saved


def entries_of(saved: dict) -> dict[int, Entry]:
    """By token count, whether or not they suit any layer."""
    try:
        return msgspec.convert(saved.get("plans"), dict[int, Entry], str_keys=True)
    except msgspec.ValidationError as error:
        raise DamagedFileError(str(error)) from error


def read(path: Path, query: PlanQuery) -> dict[int, Entry]:
    """By token count."""
    entries = entries_of(read_json(path))
    for tokens, entry in entries.items():
        if tokens < 1 or tokens & (tokens - 1) or not is_allowed(entry.plan, query):
            raise DamagedFileError(f"the tuner cannot have chosen its plan for {tokens} tokens")
    return entries


def write(path: Path, entries: dict[int, Entry], versions: dict[str, str]) -> None:
    """One line for each plan."""
    lines = ",\n".join(
        f'  "{tokens}": {json.dumps({k: v for k, v in asdict(entry).items() if v is not None})}'
        for tokens, entry in sorted(entries.items())
    )
    head = f'"format": {FORMAT},\n "versions": {json.dumps(versions)}'
    atomic.write_text(path, f'{{\n {head},\n "plans": {{\n{lines}\n }}\n}}\n')
