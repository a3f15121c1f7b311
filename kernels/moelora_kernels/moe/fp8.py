"""Scales for the fused GEMMs on FP8 weights, and FP8 rows for the second of them."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from moelora_kernels.launch.chaining import await_previous
from moelora_kernels.launch.direct import Launch, cdiv, next_power_of_2
from moelora_kernels.moe.layer import BaseWeights, Fp8Rows

LARGEST = 448.0  # of e4m3
_LARGEST = tl.constexpr(LARGEST)
_PROGRAM_VALUES = 2048


class Scaling(NamedTuple):
    """Where a GEMM finds its scales. A stride is 0 where one scale spans the axis."""

    channels: int  # that share a scale
    depth: int  # input columns that share a scale
    x_depth: int  # the same in the input, which divides that
    expert_stride: int
    channel_stride: int
    depth_stride: int


def _strides(scales: torch.Tensor) -> list[int]:
    return [stride * (size > 1) for size, stride in zip(scales.shape, scales.stride(), strict=True)]


def weight_scaling(base: BaseWeights, step: int, *, down: bool) -> Scaling | None:
    """For a kernel whose K steps are `step` long."""
    if base.scales is None:
        return None
    weights, scales = (base.down, base.scales.down) if down else (base.gate_up, base.scales.gate_up)
    channels, depth = base.scales.span(scales, weights)
    if depth == weights.shape[2]:
        depth = max(step, next_power_of_2(depth))
    return Scaling(channels, depth, depth, *_strides(scales))


def scale_arguments(
    base: BaseWeights, x: torch.Tensor | Fp8Rows, step: int, *, down: bool
) -> tuple[tuple[Any, ...], Scaling | None]:
    """The scales of x, their two strides, and the scales of the weights."""
    if (scaling := weight_scaling(base, step, down=down)) is None:
        return (None, 0, 0, None), None
    assert isinstance(x, Fp8Rows) and base.scales is not None
    scales = base.scales.down if down else base.scales.gate_up
    scaling = scaling._replace(x_depth=x.group) if x.group else scaling
    return (x.scales, *_strides(x.scales), scales), scaling


@triton.jit
def row_scales(values: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.max(tl.abs(values), 1), 1e-20) / _LARGEST


@triton.jit(do_not_specialize=["groups"])
def _quantise_rows(
    rows: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    groups: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """rows [pairs, WIDTH] to FP8 values, and a scale for each BLOCK_N of a row.

    Grid: such groups of columns, GROUPS at a time.
    """
    await_previous(CHAINED)
    ROW_GROUPS: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    n = (group % ROW_GROUPS * BLOCK_N)[:, None] + tl.arange(0, BLOCK_N)[None, :]
    at, inside = (group // ROW_GROUPS * WIDTH)[:, None] + n, (group < groups)[:, None] & (n < WIDTH)
    value = tl.load(rows + at, inside, 0.0).to(tl.float32)
    scale = row_scales(value)
    tl.store(values + at, value * (1 / scale)[:, None], inside)
    tl.store(scales + group, scale, group < groups)


def group_columns(base: BaseWeights, *, down: bool) -> int:
    """Of a GEMM's input row that share a scale: as many as do in its weights."""
    assert base.scales is not None
    scales, weights = (base.scales.down, base.down) if down else (base.scales.gate_up, base.gate_up)
    return next_power_of_2(base.scales.span(scales, weights)[1])


@functools.cache
def _quantise_launch(width: int, groups: int, columns: int) -> Launch:
    return Launch(_quantise_rows, WIDTH=width, GROUPS=groups, BLOCK_N=columns)


def quantise_rows(rows: torch.Tensor, columns: int) -> Fp8Rows:
    """Rows never share a scale, so those that no pair has written spoil no other."""
    count, width = rows.shape
    values = rows.new_empty(rows.shape, dtype=torch.float8_e4m3fn)
    scales = rows.new_empty((count, cdiv(width, columns)), dtype=torch.float32)
    groups = max(1, _PROGRAM_VALUES // columns)
    launch = _quantise_launch(width, groups, columns)
    launch(cdiv(scales.numel(), groups), rows, values, scales, scales.numel())
    return Fp8Rows(values, scales)
