"""Compile many Triton kernels at once, where their first launches would compile them in turn."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton
from triton.runtime.jit import JITFunction

from moelora_kernels.launch.direct import Launch

_MAX_THREADS = 8  # Python's share of the work leaves nothing for more


def precompile(calls: Iterable[Callable[[], object]]) -> None:
    """Make each call with its Triton launches left out. A real launch reports any failure."""
    if triton.knobs.runtime.interpret or not hasattr(triton, "AsyncCompileMode"):
        return
    launch, caller = JITFunction.run, threading.current_thread()
    kernels = set()

    def compile_only(kernel: JITFunction, *arguments: Any, warmup: bool, **named: Any) -> Any:
        kernels.add(kernel)
        is_ours = threading.current_thread() is caller
        return launch(kernel, *arguments, warmup=warmup or is_ours, **named)

    threads = min(_MAX_THREADS, len(os.sched_getaffinity(0)))
    JITFunction.run = compile_only
    try:
        with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for call in calls:
                with contextlib.suppress(Exception), Launch.through_triton():
                    call()
    finally:
        JITFunction.run = launch
    # Triton 3.8 keeps a failure, even one that only running side by side has caused.
    for cache, *_ in (caches for kernel in kernels for caches in kernel.device_caches.values()):
        for key in [key for key, entry in cache.items() if isinstance(entry, triton.FutureKernel)]:
            del cache[key]
