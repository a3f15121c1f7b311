"""Launches that cost the CPU little. A prefill runs outside CUDA graphs, so it waits for each."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, ClassVar

from torch import Tensor
from triton.compiler import CompiledKernel
from triton.runtime import driver

from moelora_kernels.chaining import chain_arguments


def cdiv(size: int, step: int) -> int:
    """Outside a kernel, Triton's own arithmetic takes microseconds."""
    return -(-size // step)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _kind(value: Any) -> Hashable:
    """Tells apart at least the values that Triton compiles apart."""
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16
    if isinstance(value, int):
        return value == 1, value % 16 == 0, abs(value) >> 31
    return value and (value.base.dtype, *value.block_shape)  # None, or a tensor descriptor


class Launch:
    """A chained kernel with its constants and options, which Triton would parse at each launch.

    The constants are the kernel's last parameters, and calls give the others by position.
    """

    _is_direct: ClassVar[bool] = True

    def __init__(self, kernel: Any, **constants: Any) -> None:
        self._kernel, self._named = kernel, constants | chain_arguments()
        self._last = [self._named[name] for name in kernel.arg_names if name in self._named]
        self._compiled: dict[Hashable, CompiledKernel] = {}

    def __call__(self, programs: int, *values: Any) -> None:
        if self._compiled and self._is_direct:
            device = driver.active.get_current_device()
            if compiled := self._compiled.get((device, *map(_kind, values))):
                stream = driver.active.get_current_stream(device)
                compiled[programs, 1, 1](*values, *self._last, stream=stream)
                return
        compiled = self._kernel[(programs,)](*values, **self._named)
        if isinstance(compiled, CompiledKernel):  # the interpreter gives none
            self._compiled[driver.active.get_current_device(), *map(_kind, values)] = compiled

    @classmethod
    @contextlib.contextmanager
    def through_triton(cls) -> Iterator[None]:
        """For code that intercepts Triton's launches."""
        before, cls._is_direct = cls._is_direct, False
        try:
            yield
        finally:
            cls._is_direct = before
