"""Read adapters on other threads, without slowing the thread that launches the steps."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from moelora_plugin.adapters.pacing import with_pauses
from moelora_plugin.adapters.storage.timeouts import ReadWatch

_Result = TypeVar("_Result")

_THREADS = 1024  # made as they are needed, so that reads that hang leave some for the others
# A step gives up the interpreter lock in every torch call. Beside a thread that runs Python, it
# would wait the default 5 ms to get it back each time.
_SWITCH_SECONDS = 2e-5
_DEFERRED_SECONDS = 0.25  # by then, the requests that waited for a load have their first tokens
_one_at_a_time = threading.Lock()
logger = logging.getLogger("vllm.moelora")  # the host's handlers, where there is a host


@contextlib.contextmanager
def beside_steps() -> Iterator[None]:
    """Around the part of a read that keeps the processor busy."""
    with _one_at_a_time:
        usual = sys.getswitchinterval()
        sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
        try:
            yield
        finally:
            sys.setswitchinterval(usual)


class Loader(Generic[_Result]):
    def __init__(self, set_up_thread: Callable[[], None] | None) -> None:
        self._readers = ThreadPoolExecutor(_THREADS, "moelora-read", set_up_thread)
        self._disposal = ThreadPoolExecutor(1, "moelora-drop", set_up_thread)
        self._reads: dict[int, Future[_Result]] = {}
        self._watches: dict[int, ReadWatch] = {}
        self.are_steps_running = False
        self._deferred: Future[None] | None = None  # the latest
        self._hurry = threading.Event()

    def start(self, number: int, read: Callable[[], _Result]) -> None:
        pausing = with_pauses(lambda: self.are_steps_running)
        watch = self._watches[number] = ReadWatch()
        self._reads[number] = self._readers.submit(watch.watching()(pausing(read)))

    def stalled(self) -> set[int]:
        return {number for number, watch in self._watches.items() if watch.is_stalled}

    def take_finished(self) -> dict[int, _Result]:
        done = [number for number, read in self._reads.items() if read.done()]
        for number in done:
            del self._watches[number]
        return {number: self._reads.pop(number).result() for number in done}

    def dispose_of(self, last_references: list[object]) -> None:
        """Unpinning and unmapping take as long as several steps. It follows what is deferred."""
        self._disposal.submit(last_references.clear)

    def defer(self, work: Callable[[], None]) -> None:
        """For a staged adapter's move to CPU memory, which would hold up the next steps."""
        due = time.monotonic() + _DEFERRED_SECONDS

        def run() -> None:
            self._hurry.wait(due - time.monotonic())
            try:
                with with_pauses(lambda: not self._hurry.is_set()):
                    work()
            except (OSError, RuntimeError):
                logger.exception("An adapter keeps a second copy on the GPU until it is removed.")

        self._deferred = self._disposal.submit(run)

    @property
    def has_deferred(self) -> bool:
        return self._deferred is not None and not self._deferred.done()

    def finish_deferred(self) -> None:
        if self._deferred is not None:
            self._hurry.set()
            self._deferred.result()
            self._hurry.clear()
