"""Hides the pool from torch.compile, which would fix our Python's decisions when it traces.

A compiled graph holds only a step's name, and calls its Python in every run and capture.
"""

from collections.abc import Callable
from typing import Any

import torch

_steps: dict[str, Callable[..., Any]] = {}


@torch.library.custom_op("moelora_sglang::change", mutates_args=["out"])
def _change(name: str, inputs: list[torch.Tensor], out: torch.Tensor) -> None:
    _steps[name](*inputs, out)


@torch.library.custom_op("moelora_sglang::compute", mutates_args=[])
def _compute(name: str, inputs: list[torch.Tensor]) -> torch.Tensor:
    return _steps[name](*inputs)


@_compute.register_fake
def _(name: str, inputs: list[torch.Tensor]) -> torch.Tensor:
    return inputs[0].new_empty(inputs[0].shape)


def _register(step: Callable[..., Any]) -> str:
    _steps[name := f"step {len(_steps)}"] = step
    return name


def changing(step: Callable[..., None]) -> Callable[..., None]:
    """For a step that takes tensors, and changes only the last."""
    name = _register(step)

    def call(*tensors: torch.Tensor) -> None:
        if torch.compiler.is_compiling():
            _change(name, list(tensors[:-1]), tensors[-1])
        else:
            step(*tensors)

    return call


def computing(step: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """For compiled code: a step whose result is new, contiguous and like its first tensor."""
    name = _register(step)
    return lambda *tensors: _compute(name, list(tensors))
