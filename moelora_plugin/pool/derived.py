"""The gain and the bias that kernels apply, from an adapter's vectors and the base weights.

This runs within a step, on every rank together, and again after the base weights have changed.
"""

from collections.abc import Mapping
from typing import Protocol

import torch

from moelora_kernels.linear.layer import LinearLora
from moelora_kernels.table import entry_factors
from moelora_plugin.adapters.shards.vectors import Vectors

Derived = dict[int, tuple[torch.Tensor, torch.Tensor]]  # by slice
_CHUNK_ELEMENTS = 1 << 22  # little GPU memory is free


class BaseLinear(Protocol):
    """A layer of the host, on this rank's columns and rows."""

    def multiply(self, x: torch.Tensor) -> torch.Tensor | None:
        """Its own GEMM, with no bias. None on a rank that does not get the result."""

    def bias(self) -> torch.Tensor | None: ...

    def sum_over_inputs(self, partial: torch.Tensor) -> torch.Tensor:
        """Over the ranks that share out its input columns."""

    @property
    def adds_bias(self) -> bool:
        """False on all but one of the ranks whose outputs are added up."""


def _row_lengths(layer: LinearLora, slot: int, base: BaseLinear) -> torch.Tensor:
    """Of the adapted weight. Unit inputs read the base's columns, however it is stored."""
    shape, entries, device = layer.shape, layer.table[slot].flatten(0, 1), layer.arena.device
    factors = [
        entry_factors(layer.arena, entries[part], shape.inputs, size)
        for part, size in enumerate(shape.outputs)
    ]
    squares = torch.zeros(sum(shape.outputs), dtype=torch.float32, device=device)
    step = max(1, _CHUNK_ELEMENTS // max(len(squares), shape.inputs))
    for first in range(0, shape.inputs, step):
        count = min(step, shape.inputs - first)
        units = torch.zeros((count, shape.inputs), dtype=shape.dtype, device=device)
        units.diagonal(first).fill_(1)
        if (columns := base.multiply(units)) is not None:
            change = [scale * a[:, first : first + count].T @ b for a, b, scale in factors]
            squares += (columns[:, : len(squares)] + torch.cat(change, 1)).square().sum(0)
    return base.sum_over_inputs(squares).sqrt()


def derive_linear(
    layer: LinearLora,
    slot: int,
    by_slice: Mapping[int, Vectors],
    base: BaseLinear,
    first_output: int,
    has_bias_inside: bool,
) -> Derived:
    """With `has_bias_inside`, the output that kernels change already holds the base's bias."""
    device, outputs, found = layer.arena.device, layer.shape.outputs, Derived()
    has_dora = any(one.magnitude is not None for one in by_slice.values())
    lengths = _row_lengths(layer, slot, base) if has_dora else None
    biases = base.bias()
    for part, vectors in by_slice.items():
        start, size = layer.shape.starts[part], outputs[part]
        gain = torch.ones(size, dtype=torch.float32, device=device)
        if vectors.magnitude is not None and lengths is not None:
            own = lengths[start : start + size]
            gain = torch.where(own > 0, vectors.magnitude.to(device) / own, 1)
        old = gain * 0 if biases is None else biases[first_output + start :][:size].float()
        wanted = old if vectors.bias is None else vectors.bias.to(device)
        if vectors.added_bias is not None:
            wanted = wanted + vectors.added_bias.to(device)
        left = old * (0 if vectors.replaces_base else gain) if has_bias_inside else old
        found[part] = gain - 1, (wanted - left) * base.adds_bias
    return found


def norm_gain(trained: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    """What turns a norm's output with one weight into that with the other."""
    return torch.where(trained == base, 1, trained / base)


def has_norm_gain(
    trained: torch.Tensor, base: torch.Tensor, offset: float, dtype: torch.dtype
) -> bool:
    """A gain follows the base's norm, so it cannot bring back what that has rounded to 0."""
    gain = norm_gain(*(offset + one.float().cpu() for one in (trained, base)))
    return bool((gain.abs() <= torch.finfo(dtype).max ** 0.5).all())
