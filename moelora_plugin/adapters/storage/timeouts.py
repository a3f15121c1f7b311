"""Watch a read's progress, so that storage that hangs holds up nothing but that read.

A system call on a dead mount cannot be interrupted. So it runs on a thread that can be left behind.
"""

import contextlib
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextvars import ContextVar, copy_context
from typing import TypeVar

from moelora_plugin import settings
from moelora_plugin.errors import AdapterError

_Result = TypeVar("_Result")

MOST_HUNG_READS = 8  # of one path
# Without progress for this long, a read no longer counts against the limits on reads under way.
_STALL_SECONDS = 0.1
_STALL_SECONDS_IN_COPY = 2.0  # it holds memory by then, and slow storage must not pass for dead
_COPY_BYTES = 2 * 2**30  # of all private copies at a time, unless one alone is larger

_lock = threading.Lock()
_watches: set["ReadWatch"] = set()
_hung: Counter[str] = Counter()  # by path, the threads that were left behind
_current: ContextVar["ReadWatch | None"] = ContextVar("read_watch", default=None)


class ReadWatch:
    """Of one read, from its first system call until its private copy is freed."""

    def __init__(self) -> None:
        self.last_progress: float | None = None  # None while it does not wait for storage
        self.extra_seconds = 0.0
        self.copy_bytes = 0
        self.is_abandoned = False

    @property
    def is_stalled(self) -> bool:
        last, limit = self.last_progress, _STALL_SECONDS
        limit = _STALL_SECONDS_IN_COPY if self.copy_bytes else limit
        return last is not None and time.monotonic() - last > limit

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        token = _current.set(self)
        with _lock:
            _watches.add(self)
        try:
            yield
        finally:
            with _lock:
                _watches.remove(self)
            _current.reset(token)


def note_progress(extra_seconds: float = 0) -> None:
    """The next step may take `extra_seconds` beyond the timeout."""
    if watch := _current.get():
        if watch.is_abandoned:
            raise TimeoutError
        watch.last_progress, watch.extra_seconds = time.monotonic(), extra_seconds


def pause(seconds: float) -> None:
    """A sleep that is not taken for a stall."""
    if watch := _current.get():
        watch.last_progress = time.monotonic() + seconds
    time.sleep(seconds)
    note_progress()


def wait_for_memory(size: int) -> None:
    """Before a private copy, so that a burst of loads does not hold all of its files at once."""
    while watch := _current.get():
        with _lock:
            taken = sum(one.copy_bytes for one in _watches - {watch} if not one.is_stalled)
            if not taken or taken + size <= _COPY_BYTES:
                watch.copy_bytes = size
                return
            watch.copy_bytes = 0  # of an earlier try
        pause(0.01)


def on_daemon_thread(work: Callable[[], _Result]) -> "Future[_Result]":
    """Not an executor's thread, which the process would wait for as it exits."""
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they may hold a private copy
            outcome.set_exception(error)

    context = copy_context()
    threading.Thread(target=context.run, args=(run,), name="moelora-copy", daemon=True).start()
    return outcome


def _count_hung(path: str, change: int) -> None:
    with _lock:
        _hung[path] += change
        if not _hung[path]:
            del _hung[path]


def with_timeout(path: str, work: Callable[[], _Result]) -> _Result:
    """Runs `work`, which reads `path`, for as long as it keeps calling `note_progress`."""
    if (watch := _current.get()) is None:
        with ReadWatch().watching():
            return with_timeout(path, work)
    if _hung[path] >= MOST_HUNG_READS:
        raise AdapterError(
            f"{MOST_HUNG_READS} earlier reads of {path!r} timed out, and still hang. "
            "Repair its storage, or load the adapter from another path."
        )
    note_progress()
    timeout, outcome = settings.read_timeout(), on_daemon_thread(work)
    while not wait([outcome], min(timeout / 4, 1)).done:
        assert watch.last_progress is not None
        if time.monotonic() - watch.last_progress > timeout + watch.extra_seconds:
            watch.is_abandoned = True
            _count_hung(path, 1)
            outcome.add_done_callback(lambda _: _count_hung(path, -1))
            raise AdapterError(
                f"Reading {path!r} timed out: nothing came for {timeout + watch.extra_seconds:g} "
                "s. Check its mount or disk. If that is only slow, raise MOELORA_READ_TIMEOUT."
            )
    watch.last_progress = None
    return outcome.result()
