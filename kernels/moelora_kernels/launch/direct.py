"""Launches that cost the CPU little. A prefill runs outside CUDA graphs, so it waits for each."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, ClassVar

from torch import Tensor
from triton.compiler import CompiledKernel
from triton.runtime import driver

from moelora_kernels.launch.chaining import chain_arguments

_NO_HOOKS = None, None, None  # what a profiler is told of a launch, and its calls before and after


def cdiv(size: int, step: int) -> int:
    """Outside a kernel, Triton's own arithmetic takes microseconds."""
    return -(-size // step)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _kinds(values: tuple[Any, ...]) -> tuple[Hashable, ...]:
    """Tells apart at least the calls that Triton compiles apart."""
    kinds: list[Hashable] = []
    for value in values:
        if isinstance(value, Tensor):
            kinds.append((value.dtype, value.data_ptr() % 16))
        elif isinstance(value, int):
            kinds.append((value == 1, value % 16 == 0, abs(value) >> 31))
        else:  # None, or a tensor descriptor
            kinds.append(value and (value.base.dtype, *value.block_shape))
    return tuple(kinds)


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
        kinds = _kinds(values)
        if self._compiled and self._is_direct:
            active = driver.active
            device = active.get_current_device()
            if compiled := self._compiled.get((device, kinds)):
                run = compiled.run  # first, since it loads a kernel that was only compiled
                stream = active.get_current_stream(device)
                handles = stream, compiled.function, compiled.packed_metadata
                run(programs, 1, 1, *handles, *_NO_HOOKS, *values, *self._last)
                return
        compiled = self._kernel[(programs,)](*values, **self._named)
        if isinstance(compiled, CompiledKernel):  # the interpreter gives none
            self._compiled[driver.active.get_current_device(), kinds] = compiled

    @classmethod
    @contextlib.contextmanager
    def through_triton(cls) -> Iterator[None]:
        """For code that intercepts Triton's launches."""
        before, cls._is_direct = cls._is_direct, False
        try:
            yield
        finally:
            cls._is_direct = before
