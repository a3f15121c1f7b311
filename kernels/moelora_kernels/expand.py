"""Add B shrunk to a tile of sorted rows, a few units at a time."""

import triton
import triton.language as tl

from moelora_kernels.sort import UNIT, load_units
from moelora_kernels.table import DOWN, GATE, UP, B, find_entry, load_offset, load_rank, load_rows


@triton.jit
def _load_b(
    arena: tl.tensor,
    entry: tl.tensor,
    present: tl.tensor,
    r: tl.tensor,
    n: tl.tensor,
    N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    rows = load_offset(entry, present, B, ALIGN) + r * N
    return load_rows(arena, rows, r < load_rank(entry, present), n, N)


@triton.jit
def load_step(
    arena: tl.tensor,
    table: tl.tensor,
    units: tl.tensor,
    unit: tl.tensor,
    end_unit: tl.tensor,
    expert: tl.tensor,
    n: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    N: tl.constexpr,
    IS_DOWN: tl.constexpr,
    HAS_GATE: tl.constexpr,
    UNITS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For `add_step`: each lane's slot and rank, and columns `n` of its row of each B."""
    lane = tl.arange(0, UNITS * UNIT)
    slot, first_rank = load_units(units, unit + lane // UNIT, end_unit)
    r = first_rank + lane % UNIT
    entry = find_entry(table, slot, expert, DOWN if IS_DOWN else UP, SLOT_STRIDE)
    b = _load_b(arena, entry, slot >= 0, r, n, N, ALIGN)
    gate_b = b
    if HAS_GATE:
        entry = find_entry(table, slot, expert, GATE, SLOT_STRIDE)
        gate_b = _load_b(arena, entry, slot >= 0, r, n, N, ALIGN)
    return slot, r, gate_b, b


@triton.jit
def _dot_present(s: tl.tensor, b: tl.tensor, present: tl.tensor, total: tl.tensor) -> tl.tensor:
    # The `where`s change no value. Without them, Triton waits for each load where it is made.
    s, b = tl.where(present[None, :], s, 0.0), tl.where(present[:, None], b, 0.0)
    return tl.dot(s, b.to(s.dtype), total)


@triton.jit
def add_step(
    gate: tl.tensor,
    total: tl.tensor,
    step: tl.tuple,
    shrunk: tl.tensor,
    row: tl.tensor,
    row_slot: tl.tensor,
    MAX_RANK: tl.constexpr,
    HAS_GATE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    slot, r, gate_b, b = step
    mine = row_slot[:, None] == slot[None, :]
    own = shrunk + row.to(tl.int64)[:, None] * ((2 if HAS_GATE else 1) * MAX_RANK) + r[None, :]
    s = tl.load(own + (MAX_RANK if HAS_GATE else 0), mine, 0.0)
    gate_s = tl.load(own, mine, 0.0) if HAS_GATE else s
    if HAS_GATE:
        gate = _dot_present(gate_s, gate_b, slot >= 0, gate)
    return gate, _dot_present(s, b, slot >= 0, total)
