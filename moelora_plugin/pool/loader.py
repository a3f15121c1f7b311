"""Read adapters on other threads, without slowing the thread that launches the steps."""

import contextlib
import sys
import threading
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
_one_at_a_time = threading.Lock()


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
        """Unpinning and unmapping take as long as several steps."""
        self._disposal.submit(last_references.clear)
