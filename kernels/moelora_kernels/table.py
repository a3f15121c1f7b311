"""The table through which kernels find adapter factors at run time.

`arena` is one flat tensor. `table[slot, expert, target]` is four int64 words: the arena offsets
of A [rank, in] and of B, stored transposed as [rank, out]; the rank, 0 for absent; and the bits
of a float32 scale. With B transposed, every row is aligned at any rank, with no padding.

An expert with DoRA has 1 above the scale's bits. Its B has one more row, which is the gain less 1.

Experts in 8 bits see the arena as int8. Right before each matrix lies a bfloat16 scale for each of
its rows. Those of A and B both belong to a rank, so the shrink applies both.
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
# A shrink times B's row scales would underflow float16, so this much of them stays with B.
_FLOAT16_SHIFT = tl.constexpr(128.0)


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
def scale_ranks(
    scale: tl.tensor,
    arena: tl.tensor,
    entry: tl.tensor,
    r: tl.tensor,
    live: tl.tensor,
    shrunk: tl.tensor,
) -> tl.tensor:
    """What ranks `r` of the shrink are multiplied by on their way to `shrunk`."""
    if arena.dtype.element_ty == tl.int8:
        entry += tl.zeros_like(r)
        scales = arena.to(tl.pointer_type(tl.bfloat16)) + (r - load_rank(entry, live))
        scale *= tl.load(scales + tl.load(entry + A, live, 0) // 2, live, 0.0).to(tl.float32)
        scale *= tl.load(scales + tl.load(entry + B, live, 0) // 2, live, 0.0).to(tl.float32)
        if shrunk.dtype.element_ty == tl.float16:
            scale *= _FLOAT16_SHIFT
    return scale


@triton.jit
def as_float32(factor: tl.tensor) -> tl.tensor:
    if factor.dtype == tl.int8:  # two additions are faster than the GPU's conversion
        values = (factor.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    else:
        values = factor.to(tl.float32)
    return values


@triton.jit
def as_operand(b: tl.tensor, shrunk: tl.tensor) -> tl.tensor:
    """B, for a dot with values that have been through `scale_ranks`."""
    operand = b.to(shrunk.dtype)
    if b.dtype == tl.int8 and shrunk.dtype == tl.float16:
        operand *= 1 / _FLOAT16_SHIFT
    return operand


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


def _matrix(arena: torch.Tensor, offset: int, rank: int, length: int) -> torch.Tensor:
    values = arena[offset : offset + rank * length].view(rank, length).float()
    if arena.dtype is torch.int8 and rank:
        return values * arena[offset - 2 * rank : offset].view(torch.bfloat16)[:, None]
    return values


def entry_factors(
    arena: torch.Tensor, entry: torch.Tensor, inputs: int, outputs: int
) -> tuple[torch.Tensor, torch.Tensor, float]:
    """Torch twin of the loads above: float32 A [rank, in], B [rank, out], and the scale."""
    a_at, b_at, rank, bits = entry.tolist()
    a, b = _matrix(arena, a_at, rank, inputs), _matrix(arena, b_at, rank, outputs)
    return a, b, struct.unpack("fi", struct.pack("q", bits))[0]


def read_factors(
    layer: LoraLayer, slot: int, expert: int, target: Target
) -> tuple[torch.Tensor, torch.Tensor, float]:
    inputs, outputs = layer.shape.hidden, layer.shape.width
    if target is Target.DOWN:
        inputs, outputs = outputs, inputs
    return entry_factors(layer.arena, layer.table[slot, expert, target], inputs, outputs)
