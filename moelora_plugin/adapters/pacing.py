"""Pauses in a read that runs beside the engine's steps.

A step gives up the interpreter lock in each of its hundreds of torch calls, and waits for a busy
reader every time. Pinning holds up its CUDA calls in the same way. In a pause, it runs freely.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_WORK_SECONDS = 0.006
_PAUSE_SECONDS = 0.003  # about the CPU time of a decode step


class _Schedule:
    """Of one read. Its threads pause together, or a step would always meet one that works."""

    def __init__(self, are_steps_running: Callable[[], bool]) -> None:
        self._are_steps_running, self._pausing = are_steps_running, threading.Lock()
        self._next_pause = time.monotonic() + _WORK_SECONDS

    def pause_if_due(self) -> None:
        with self._pausing:
            if time.monotonic() >= self._next_pause:
                if self._are_steps_running():
                    time.sleep(_PAUSE_SECONDS)
                self._next_pause = time.monotonic() + _WORK_SECONDS


_schedule: ContextVar[_Schedule | None] = ContextVar("schedule", default=None)


@contextlib.contextmanager
def with_pauses(are_steps_running: Callable[[], bool]) -> Iterator[None]:
    """On this thread, and on those that run in a copy of its context."""
    token = _schedule.set(_Schedule(are_steps_running))
    try:
        yield
    finally:
        _schedule.reset(token)


def give_way() -> None:
    """For each turn of a long loop."""
    if schedule := _schedule.get():
        schedule.pause_if_due()
