"""The settings that the tuner may choose, which are also all that a stored plan may hold."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

from moelora_kernels.launch.tiles import (
    FusedPlan,
    GemmTile,
    GemvPlan,
    GemvTile,
    PairTile,
    Plan,
    ShrinkTile,
)
from moelora_plugin.tuning.query import PlanQuery


@dataclass(frozen=True)
class HostTile:
    """Of the host's two GEMMs, which serve the base model and the staged path."""

    rows: int
    columns: int
    depth: int
    group: int
    warps: int
    stages: int


def _powers(lowest: int, highest: int) -> tuple[int, ...]:
    return tuple(1 << bit for bit in range(lowest.bit_length() - 1, highest.bit_length()))


_STAGES = (2, 3, 4, 5)
_CHOICES: dict[type, dict[str, tuple[int, ...]]] = {
    PairTile: {"ranks": _powers(4, 64), "columns": _powers(16, 1024), "warps": _powers(1, 8)},
    GemvTile: {"rows": _powers(1, 16), "warps": _powers(1, 8)},
    ShrinkTile: {
        "units": _powers(1, 4),
        "programs": _powers(1, 32),
        "depth": _powers(16, 512),
        "warps": _powers(2, 8),
        "stages": _STAGES,
        "rows": _powers(16, 128),
    },
    GemmTile: {
        "columns": _powers(16, 256),
        "depth": _powers(16, 256),
        "warps": (4, 8),
        "stages": _STAGES,
        "units": _powers(1, 8),
        "group": (1, 4, 8, 16),
        "tma": (False, True),
        "persistent": (False, True),
    },
    FusedPlan: {"rows": _powers(16, 128), "sort_block": _powers(128, 8192)},
    HostTile: {
        "rows": _powers(16, 256),
        "columns": _powers(32, 256),
        "depth": _powers(32, 256),
        "group": (1, 16, 32, 64),
        "warps": (4, 8),
        "stages": _STAGES,
    },
}


def neighbours(setting: Any) -> Iterator[Any]:
    """Those that differ from `setting` by one step of one value."""
    for field in fields(setting):
        if getattr(setting, "persistent", False) and field.name != "persistent":
            continue  # that kernel has no settings
        value = getattr(setting, field.name)
        if is_dataclass(value):
            steps = list(neighbours(value))
        else:
            choices = _CHOICES[type(setting)][field.name]
            steps = [c for c in choices if c > value][:1] + [c for c in choices if c < value][-1:]
        yield from (replace(setting, **{field.name: step}) for step in steps)


def _is_in_space(setting: Any) -> bool:
    values = {field.name: getattr(setting, field.name) for field in fields(setting)}
    return all(
        _is_in_space(value) if is_dataclass(value) else value in _CHOICES[type(setting)][name]
        for name, value in values.items()
    )


def is_allowed(plan: Plan, query: PlanQuery) -> bool:
    if isinstance(plan, GemvPlan) and not query.may_fuse:
        return False
    if isinstance(plan, FusedPlan):
        uses_tma = plan.gate_up.tma or plan.down.tma
        if not query.may_fuse or (uses_tma and not query.may_use_tma):
            return False
        persists = plan.gate_up.persistent or plan.down.persistent
        if persists and not (query.may_persist and plan.rows == 128):
            return False
    return _is_in_space(plan)


def is_plausible(tile: HostTile) -> bool:
    """Looser than the search space, which the host's own choices need not lie in."""
    sizes = tile.rows, tile.columns, tile.depth, tile.warps
    return all(size in _powers(1, 1024) for size in sizes) and min(tile.group, tile.stages) > 0
