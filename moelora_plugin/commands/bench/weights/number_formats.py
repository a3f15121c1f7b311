"""Round weights [experts, outputs, inputs] to FP8 or MXFP4, for benchmarks and tests."""

from typing import NamedTuple

import torch

_FP8_MAX = 448.0
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MX_BLOCK = 32


class Rounded(NamedTuple):
    values: torch.Tensor
    scales: torch.Tensor
    exact: torch.Tensor  # what the two stand for, in float32


def round_to_fp8(weight: torch.Tensor, block: tuple[int, int]) -> Rounded:
    """One scale for each `block` of outputs and inputs, which must divide the weight."""
    blocks = weight.float().unflatten(2, (-1, block[1])).unflatten(1, (-1, block[0]))
    scales = blocks.abs().amax((2, 4), keepdim=True) / _FP8_MAX
    values = (blocks / scales).to(torch.float8_e4m3fn)
    exact = values.float() * scales
    return Rounded(values.reshape(weight.shape), scales[:, :, 0, :, 0], exact.reshape(weight.shape))


def round_to_mxfp4(weight: torch.Tensor) -> Rounded:
    """As checkpoints hold it: two values to a byte, the first in its low half; biased exponents."""
    blocks = weight.float().unflatten(2, (-1, _MX_BLOCK))
    grid = blocks.new_tensor(_FP4_VALUES)
    exponents = (blocks.abs().amax(3, keepdim=True) / grid[-1]).log2().ceil().clamp(min=-127)
    sizes = blocks.abs().div(exponents.exp2()).contiguous()
    steps = torch.bucketize(sizes, (grid[1:] + grid[:-1]) / 2, out_int32=True)
    exact = grid[steps].copysign(blocks) * exponents.exp2()
    codes = (steps + 8 * (blocks < 0)).flatten(2).to(torch.uint8)
    values = codes[..., 0::2] | codes[..., 1::2] << 4
    return Rounded(values, (exponents[..., 0] + 127).to(torch.uint8), exact.flatten(2))
