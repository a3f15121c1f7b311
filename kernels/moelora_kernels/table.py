"""The table through which kernels find adapter factors at run time.

`arena` is one flat tensor. `table[slot, expert, target]` is four int64 words: the arena offsets
of A [rank, in] and of B, stored transposed as [rank, out]; the rank, 0 for absent; and the bits
of a float32 scale. With B transposed, every row is aligned at any rank, with no padding.

An expert with DoRA has 1 above the scale's bits. Its B has one more row, which is the gain less 1.
"""

import struct
from enum import IntEnum

import torch
import triton
import triton.language as tl

from moelora_kernels.moe.layer import LoraLayer


class Target(IntEnum):
    GATE = 0
    UP = 1
    DOWN = 2


ENTRY_SHAPE = (len(Target), 4)
A_WORD, B_WORD, RANK_WORD, SCALE_WORD = range(4)

GATE = tl.constexpr(Target.GATE.value)
UP = tl.constexpr(Target.UP.value)
DOWN = tl.constexpr(Target.DOWN.value)
A = tl.constexpr(A_WORD)
B = tl.constexpr(B_WORD)


def scale_word(scale: float, has_gain: bool = False) -> int:
    return struct.unpack("q", struct.pack("fi", scale, has_gain))[0]


def table_arguments(layer: LoraLayer) -> dict[str, object]:
    return {
        "arena": layer.arena,
        "table": layer.table,
        "SLOT_STRIDE": layer.table.stride(0),
        "ALIGN": layer.shape.alignment,
    }


@triton.jit
def find_entry(
    table: tl.tensor,
    slot: tl.tensor,
    expert: tl.tensor,
    target: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
) -> tl.tensor:
    return table + slot * SLOT_STRIDE + expert * 12 + target * 4


@triton.jit
def load_offset(
    entry: tl.tensor, present: tl.tensor, FACTOR: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tensor:
    # Rounding changes nothing, but proves the alignment; without it, loads are 2 bytes wide.
    return tl.load(entry + FACTOR, present, 0) // ALIGN * ALIGN


@triton.jit
def load_rank(entry: tl.tensor, present: tl.tensor) -> tl.tensor:
    return tl.load(entry + 2, present, 0).to(tl.int32)


@triton.jit
def load_scale(entry: tl.tensor, present: tl.tensor) -> tl.tensor:
    return tl.load(entry + 3, present, 0).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def load_has_gain(entry: tl.tensor, present: tl.tensor) -> tl.tensor:
    return tl.load(entry + 3, present, 0) >> 32 != 0


@triton.jit
def load_rows(
    source: tl.tensor,
    row_offsets: tl.tensor,
    row_mask: tl.tensor,
    columns: tl.tensor,
    LENGTH: tl.constexpr,
) -> tl.tensor:
    """[rows, columns] of rows that are LENGTH long; zero for masked rows and past the end."""
    mask = row_mask[:, None]
    if tl.constexpr(LENGTH) % columns.shape[0] != 0:
        mask = mask & (columns < LENGTH)[None, :]
    return tl.load(source + row_offsets[:, None] + columns[None, :], mask, 0.0)


def entry_factors(
    arena: torch.Tensor, entry: torch.Tensor, inputs: int, outputs: int
) -> tuple[torch.Tensor, torch.Tensor, float]:
    """Torch twin of the loads above: float32 A [rank, in], B [rank, out], and the scale."""
    a_at, b_at, rank, bits = entry.tolist()
    a = arena[a_at : a_at + rank * inputs].view(rank, inputs)
    b = arena[b_at : b_at + rank * outputs].view(rank, outputs)
    return a.float(), b.float(), struct.unpack("fi", struct.pack("q", bits))[0]


def read_factors(
    layer: LoraLayer, slot: int, expert: int, target: Target
) -> tuple[torch.Tensor, torch.Tensor, float]:
    inputs, outputs = layer.shape.hidden, layer.shape.width
    if target is Target.DOWN:
        inputs, outputs = outputs, inputs
    return entry_factors(layer.arena, layer.table[slot, expert, target], inputs, outputs)
