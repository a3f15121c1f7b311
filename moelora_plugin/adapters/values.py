"""Checks on the numbers in an adapter."""

import math

import torch

from moelora_plugin.adapters.canonical import LinearFactors
from moelora_plugin.errors import AdapterError


def is_finite(values: torch.Tensor) -> bool:
    # aminmax passes NaN on, and needs no temporary of the adapter's size.
    return values.numel() == 0 or all(map(math.isfinite, values.aminmax()))


def not_finite(name: str, saved: torch.Tensor, dtype: torch.dtype) -> AdapterError:
    """For values that are not finite in `dtype`, which were `saved` in the file."""
    if is_finite(saved):
        remedy = "Serve in bfloat16" if dtype is torch.float16 else "Use another checkpoint"
        return AdapterError(f"{name!r} has values too large for {dtype}. {remedy}.")
    return AdapterError(
        f"{name!r} holds NaN or infinite values. "
        "Use a checkpoint from before the training diverged."
    )


def check_scale(name: str, scale: float, dtype: torch.dtype) -> None:
    if abs(scale) > torch.finfo(dtype).max:
        value = torch.tensor(scale, dtype=torch.float64)
        raise not_finite(f"{name}, scaled by lora_alpha", value, dtype)


def converted(name: str, saved: torch.Tensor, dtype: torch.dtype, scale: float = 1) -> torch.Tensor:
    """Always a copy, since a file may change, and a trainer's tensors will."""
    values = (saved if scale == 1 else saved.float() * scale).to("cpu", dtype, copy=True)
    if not is_finite(values):
        raise not_finite(name, saved, dtype)
    return values


def scaled_pair(factors: LinearFactors, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """A, and B with the scale folded in."""
    return (
        converted(f"{factors.source}.lora_A", factors.a, dtype),
        converted(f"{factors.source}.lora_B", factors.b, dtype, factors.scale),
    )
