"""Pauses in a read that runs beside the engine's steps.

A step gives up the interpreter lock in each of its hundreds of torch calls, and waits for a busy
reader every time. Pinning holds up its CUDA calls in the same way. In a pause, it runs freely.
"""

import contextlib
import math
import threading
import time
from collections.abc import Iterator

_WORK_SECONDS = 0.006
_PAUSE_SECONDS = 0.003  # about the CPU time of a decode step


class _Schedule(threading.local):
    next_pause = math.inf


_schedule = _Schedule()


@contextlib.contextmanager
def with_pauses() -> Iterator[None]:
    """On this thread. A read that no step runs beside has no use for them."""
    _schedule.next_pause = time.monotonic() + _WORK_SECONDS
    try:
        yield
    finally:
        _schedule.next_pause = math.inf


def give_way() -> None:
    """For each turn of a long loop."""
    if time.monotonic() >= _schedule.next_pause:
        time.sleep(_PAUSE_SECONDS)
        _schedule.next_pause = time.monotonic() + _WORK_SECONDS
