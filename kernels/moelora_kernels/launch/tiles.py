"""Launch settings. A plan names a kernel path and its tiles; every size is a power of two."""

from dataclasses import dataclass

from triton import next_power_of_2


def block_size(wanted: int, size: int) -> int:
    """No larger than `size` needs, and no smaller than a tensor core takes."""
    return max(16, min(wanted, next_power_of_2(size)))


@dataclass(frozen=True)
class PairTile:
    """One step of a per-pair kernel covers `ranks` rows of a factor, `columns` wide."""

    ranks: int
    columns: int
    warps: int = 4


@dataclass(frozen=True)
class StagedPlan:
    shrink: PairTile
    activate: PairTile
    total: PairTile


@dataclass(frozen=True)
class GemvTile:
    """A program takes `rows` of the weights. Its threads lie side by side along them."""

    rows: int
    warps: int = 4


@dataclass(frozen=True)
class GemvPlan:
    """For so few pairs that each may read its expert's weights alone."""

    gate_up: GemvTile
    activate: PairTile
    down: GemvTile


@dataclass(frozen=True)
class ShrinkTile:
    """`programs` share each row tile, and each takes `units` of 16 ranks at a time."""

    units: int
    programs: int
    depth: int
    warps: int = 4
    stages: int = 4
    rows: int = 128  # in one step, at most


@dataclass(frozen=True)
class GemmTile:
    columns: int  # of the output: a gated tile computes twice as many
    depth: int
    warps: int = 4
    stages: int = 4
    units: int = 4  # of 16 ranks, added in one step
    group: int = 1  # row tiles that run together and share weights through L2
    tma: bool = False
    persistent: bool = False  # `hopper/` runs instead, on tiles of 128 rows, if it serves the layer


@dataclass(frozen=True)
class FusedPlan:
    rows: int
    sort_block: int
    shrink_gate_up: ShrinkTile
    gate_up: GemmTile
    shrink_down: ShrinkTile
    down: GemmTile


@dataclass(frozen=True)
class RowTile:
    columns: int
    units: int  # of 16 ranks, added in one step
    warps: int = 4
    stages: int = 3
    steps: int = 8  # of `columns`, in one program


@dataclass(frozen=True)
class SortedPlan:
    """The staged path, for batches so large that pairs share their factors."""

    rows: int
    sort_block: int
    shrink_gate_up: ShrinkTile
    activate: RowTile
    shrink_down: ShrinkTile
    add_down: RowTile


Plan = StagedPlan | SortedPlan | FusedPlan | GemvPlan


@dataclass(frozen=True)
class ExpandTile:
    rows: int
    columns: int
    warps: int = 4


@dataclass(frozen=True)
class BaseTile:
    """Of a linear layer's own GEMM. It has the shrink's warps."""

    rows: int
    columns: int
    depth: int
    stages: int


@dataclass(frozen=True)
class LinearPlan:
    shrink: ShrinkTile
    splits: int  # of the input's columns, each summed by its own program
    expand: ExpandTile
    overlap: bool  # whether the shrink runs beside the layer's own GEMM
    base: BaseTile | None = None  # if the layer's own GEMM is in the shrink's launch
