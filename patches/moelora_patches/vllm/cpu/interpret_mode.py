"""Prepares a process for MOELORA_CPU=interpret."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from moelora_plugin.errors import SetupError


@functools.cache
def install() -> None:
    if not isinstance(tl.sum, interpreter.InterpretedFunction):
        raise SetupError(
            "Triton was imported before MOELORA_CPU=interpret could switch its interpreter on: "
            "set TRITON_INTERPRET=1 as well, or import vllm.LLM first."
        )
    builder = interpreter.interpreter_builder
    # The check repeats all integer arithmetic in 64 bits, and only debug mode reads the result.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _rebind_language_once_per_launch()
    _shrink_without_split_k()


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


def _shrink_without_split_k() -> None:
    """Dense LoRA splits K 64 ways to fill a GPU, and the interpreter runs each part in turn."""
    from vllm.lora.ops.triton_ops import lora_shrink_op

    choose_config = lora_shrink_op.get_lora_op_configs

    def unsplit_config(*args: Any, **kwargs: Any) -> dict[str, Any]:
        return choose_config(*args, **kwargs) | {"split_k": 1}

    lora_shrink_op.get_lora_op_configs = unsplit_config
