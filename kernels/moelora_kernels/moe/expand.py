"""Add B shrunk to a tile of sorted rows, a few units at a time."""

import triton
import triton.language as tl

from moelora_kernels.moe.sort import UNIT, load_units
from moelora_kernels.table import (
    DOWN,
    GATE,
    UP,
    B,
    as_operand,
    find_entry,
    load_offset,
    load_rank,
    load_rows,
)


@triton.jit
def find_rows(
    entry: tl.tensor, present: tl.tensor, r: tl.tensor, N: tl.constexpr, ALIGN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return load_offset(entry, present, B, ALIGN) + r * N, r < load_rank(entry, present)


@triton.jit
def find_step(
    table: tl.tensor,
    units: tl.tensor,
    unit: tl.tensor,
    end_unit: tl.tensor,
    expert: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    N: tl.constexpr,
    IS_DOWN: tl.constexpr,
    HAS_GATE: tl.constexpr,
    UNITS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each lane's slot and rank, and its row of the gate's B and of the other."""
    lane = tl.arange(0, UNITS * UNIT)
    slot, first_rank = load_units(units, unit + lane // UNIT, end_unit)
    r = first_rank + lane % UNIT
    entry = find_entry(table, slot, expert, DOWN if IS_DOWN else UP, SLOT_STRIDE)
    rows, live = find_rows(entry, slot >= 0, r, N, ALIGN)
    gate_rows, gate_live = rows, live
    if HAS_GATE:
        entry = find_entry(table, slot, expert, GATE, SLOT_STRIDE)
        gate_rows, gate_live = find_rows(entry, slot >= 0, r, N, ALIGN)
    return slot, r, gate_rows, gate_live, rows, live


@triton.jit
def load_bs(
    arena: tl.tensor, step: tl.tuple, n: tl.tensor, N: tl.constexpr, HAS_GATE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    _, _, gate_rows, gate_live, rows, live = step
    b = load_rows(arena, rows, live, n, N)
    return load_rows(arena, gate_rows, gate_live, n, N) if HAS_GATE else b, b


@triton.jit
def load_shrunk(
    shrunk: tl.tensor,
    step: tl.tuple,
    row: tl.tensor,
    row_slot: tl.tensor,
    MAX_RANK: tl.constexpr,
    HAS_GATE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """[rows, lanes], with zeros where a lane is another slot's."""
    mine = row_slot[:, None] == step[0][None, :]
    own = shrunk + row.to(tl.int64)[:, None] * ((2 if HAS_GATE else 1) * MAX_RANK)
    own += step[1][None, :]
    gate_s = tl.load(own, mine, 0.0)
    return gate_s, tl.load(own + MAX_RANK, mine, 0.0) if HAS_GATE else gate_s


@triton.jit
def add_products(
    gate: tl.tensor, total: tl.tensor, ss: tl.tuple, bs: tl.tuple, HAS_GATE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if HAS_GATE:
        gate = tl.dot(ss[0], as_operand(bs[0], ss[0]), gate)
    return gate, tl.dot(ss[1], as_operand(bs[1], ss[1]), total)
