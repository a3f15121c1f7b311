"""Prepares a process for MOELORA_CPU=interpret."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from moelora_plugin.errors import SetupError


@functools.cache
def install() -> None:
    _interpret_the_standard_library()
    JITFunction.run = _refuse_launch
    builder = interpreter.interpreter_builder
    # The check repeats all integer arithmetic in 64 bits, and only debug mode reads the result.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _rebind_language_once_per_launch()
    _multiply_bfloat16_as_a_gpu_does()
    # The interpreter has no libdevice, and the sampler of some releases calls this.
    libdevice.log1p = _log1p
    _shrink_without_split_k()
    # Stock expert LoRA asks, to size its tiles.
    vars(torch.accelerator).update(current_device_index=lambda: 0)


def _interpret_the_standard_library() -> None:
    """Older releases import Triton, and so define `tl.sum` and its kin, before any plugin runs."""
    interpreted = functools.cache(interpreter.InterpretedFunction)
    modules = [module for name, module in sys.modules.items() if name.startswith(tl.__name__)]
    for owner in (*modules, tl.tensor):
        for name, value in list(vars(owner).items()):
            if isinstance(value, JITFunction):
                twin = interpreted(value.fn)
                setattr(owner, name, functools.partialmethod(twin) if owner is tl.tensor else twin)


def _refuse_launch(kernel: JITFunction, *args: Any, **kwargs: Any) -> NoReturn:
    raise SetupError(
        f"The Triton kernel {kernel.__name__} was imported before MOELORA_CPU=interpret could "
        "switch the interpreter on: set TRITON_INTERPRET=1 as well, or import vllm.LLM first."
    )


def _rebind_language_once_per_launch() -> None:
    """The interpreter rebinds all of `triton.language` at every call of a device function."""
    rebind, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    rebound_modules: set[str] = set()

    def rebind_once(function: Callable[..., Any]) -> Any:
        if function.__module__ in rebound_modules:
            return None
        rebound_modules.add(function.__module__)
        return rebind(function)

    def launch_afresh(executor: Any, *args: Any, **kwargs: Any) -> Any:
        rebound_modules.clear()
        return launch(executor, *args, **kwargs)

    interpreter._patch_lang = rebind_once
    interpreter.GridExecutor.__call__ = launch_afresh


def _multiply_bfloat16_as_a_gpu_does() -> None:
    """From 0.19 to 0.32 stock expert LoRA casts its operands to bfloat16, whatever the model's."""
    builder = interpreter.interpreter_builder
    truncate, dot = builder.create_fp_trunc, builder.create_dot

    def narrow(tile: Any, target: Any) -> Any:
        if not target.scalar.is_bf16():
            return truncate(tile, target)
        # The interpreter would round towards zero.
        bits = torch.tensor(tile.data).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(bits.numpy(), target.scalar)

    def widen(tile: Any) -> Any:
        # The interpreter would multiply the bits, as integers.
        return builder.cast_impl(tile, tl.float32) if tile.dtype.scalar.is_bf16() else tile

    builder.create_fp_trunc = narrow
    builder.create_dot = lambda a, b, *rest: dot(widen(a), widen(b), *rest)


def _log1p(tile: Any) -> Any:
    handle = interpreter.interpreter_builder.unary_op(tile.handle, numpy.log1p)
    return tl.tensor(handle, tile.type)


def _shrink_without_split_k() -> None:
    """Dense LoRA splits K 64 ways to fill a GPU, and the interpreter runs each part in turn."""
    from vllm.lora.ops.triton_ops import lora_shrink_op

    choose_config = lora_shrink_op.get_lora_op_configs

    def unsplit_config(*args: Any, **kwargs: Any) -> dict[str, Any]:
        return choose_config(*args, **kwargs) | {"split_k": 1}

    lora_shrink_op.get_lora_op_configs = unsplit_config
