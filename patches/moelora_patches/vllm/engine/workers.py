"""Send the adapter scheduler's commands to all workers, and collect their reports between steps."""

import contextlib
import functools
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from vllm.v1.executor.uniproc_executor import UniProcExecutor

from moelora_patches.patching import HostMethod
from moelora_patches.vllm.engine import cpu_limits
from moelora_patches.vllm.worker.manager import logger
from moelora_plugin.errors import AdapterError
from moelora_plugin.scheduling.adapter_scheduler import AdapterScheduler
from moelora_plugin.scheduling.messages import Command, Evict, Offered, Report, Source
from moelora_plugin.terminal import printable

_POLL_SECONDS = 0.0005


def _on_worker(worker: Any, method: str, *arguments: object) -> object:
    return getattr(worker.model_runner.lora_manager, method)(*arguments)


def _is_asleep(executor: Any) -> bool:
    return "weights" in executor.sleeping_tags


def _tell_of_sleep(executor: Any, is_asleep: bool) -> None:
    if executor.vllm_config.lora_config is not None:
        executor.collective_rpc(_on_worker, args=("note_sleep", is_asleep))


def decorate_sleep(host_sleep: HostMethod) -> HostMethod:
    @functools.wraps(host_sleep)
    def sleep(executor: Any, *arguments: Any, **options: Any) -> Any:
        if not _is_asleep(executor):
            _tell_of_sleep(executor, True)
        return decorate_wake_up(host_sleep)(executor, *arguments, **options)  # it may decline

    return sleep


def decorate_wake_up(host_wake_up: HostMethod) -> HostMethod:
    @functools.wraps(host_wake_up)
    def wake_up(executor: Any, *arguments: Any, **options: Any) -> Any:
        answer = host_wake_up(executor, *arguments, **options)
        if not _is_asleep(executor):
            _tell_of_sleep(executor, False)
        return answer

    return wake_up


class Workers:
    """The engine core's client for all workers. A result counts once every rank has reported it."""

    def __init__(self, executor: Any, scheduler: Any, waits: bool) -> None:
        """If it `waits`, each call ends its own loading."""
        self._executor, self._scheduler, self.waits = executor, weakref.proxy(scheduler), waits
        pool_bytes, cpu_bytes = zip(*self._ask("capacity"), strict=True)
        config = executor.vllm_config.lora_config
        host = (cpu_limits.most_adapters(config), *cpu_bytes)
        self.adapter_scheduler = AdapterScheduler((config.max_loras, *pool_bytes), host)
        self._ranks = len(pool_bytes)
        self._unanswered: deque[Any] = deque()
        self._read: dict[int, dict[int, Any]] = defaultdict(dict)  # by number and rank
        self._placed: dict[int, dict[int, Any]] = defaultdict(dict)
        self._held_back: list[Command] = []

    def _ask(self, method: str, *arguments: object, non_block: bool = False) -> Any:
        arguments = (method, *arguments)
        return self._executor.collective_rpc(_on_worker, args=arguments, non_block=non_block)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        before, self.waits = self.waits, True
        try:
            yield
        finally:
            self.waits = before

    def serve_other_engines(self) -> bool:
        return any(self._ask("serves_other_engines"))

    def slot_of(self, number: int) -> int:
        return self.ask_first("slot_of", number)

    def ask_first(self, method: str, *arguments: object) -> Any:
        """All are called, and the first one answers."""
        return self._ask(method, *arguments)[0]

    @property
    def are_busy(self) -> bool:
        has_work = (
            self.adapter_scheduler.commands
            or self._unanswered
            or self.adapter_scheduler.expects_reports
        )
        return bool(has_work) and not self.are_frozen

    @property
    def are_frozen(self) -> bool:
        """One of the host's executors checkpoints its workers in a sleep, and then calls raise."""
        return getattr(self._executor, "_checkpoint_active", False)

    @property
    def is_asleep(self) -> bool:
        return _is_asleep(self._executor)

    def _note_sleep(self) -> None:
        self.adapter_scheduler.is_asleep = self.is_asleep

    def exchange(self) -> None:
        self._note_sleep()
        if self.are_frozen:
            return
        self._take_answers()
        if self.adapter_scheduler.expects_reports and not self._unanswered:
            self._send()
        while self.adapter_scheduler.commands:
            self._send()

    def _send(self) -> None:
        adapter_scheduler = self.adapter_scheduler
        commands, self._held_back = [*self._held_back, *adapter_scheduler.commands], []
        adapter_scheduler.commands.clear()
        if adapter_scheduler.is_asleep:  # an eviction writes to the pool's table
            self._held_back = [command for command in commands if isinstance(command, Evict)]
            commands = [command for command in commands if not isinstance(command, Evict)]
        state = self.waits, bool(self._scheduler.running), set(adapter_scheduler.cpu_cache.current)
        self._unanswered.append(self._ask("execute", commands, *state, non_block=True))
        self._take_answers()

    def _take_answers(self) -> None:
        while self._unanswered:
            # Only the futures of worker processes can be unfinished. Since 0.34 they have `poll`.
            if not (self.waits or getattr(self._unanswered[0], "poll", lambda: True)()):
                return
            reports = self._unanswered.popleft().result()
            self.adapter_scheduler.reads.stalled = set().union(
                *(report.stalled for report in reports)
            )
            for rank, report in enumerate(reports):
                self._note(rank, report)

    def _note(self, rank: int, report: Report) -> None:
        for number, result in report.read.items():
            if results := self._once_all_have_told(self._read, number, rank, result):
                self.adapter_scheduler.finish_read(number, results)
        for number, failure in report.placed.items():
            if failures := self._once_all_have_told(self._placed, number, rank, failure):
                self.adapter_scheduler.finish_placing(number, next(filter(None, failures), None))

    def _once_all_have_told(
        self, told: dict[int, dict[int, Any]], number: int, rank: int, result: Any
    ) -> list[Any]:
        told[number][rank] = result
        if len(told[number]) < self._ranks:
            return []
        return [result for _, result in sorted(told.pop(number).items())]

    def catch_up(self) -> None:
        """Before each decision, since code in the engine's process may have called the workers."""
        self._note_sleep()
        if self.waits or isinstance(self._executor, UniProcExecutor):
            self.adopt_their_changes()

    def adopt_their_changes(self) -> None:
        """RL frameworks add and remove adapters inside the workers, and expect them served."""
        self._note_sleep()
        removed, offered, pinned = set[int](), dict[int, tuple[str, str]](), set[int]()
        for changes in () if self.are_frozen else self._ask("take_changes"):
            removed |= changes.removed
            offered |= changes.offered
            pinned |= changes.pinned
        if not (removed or offered or pinned):
            return
        for key in sorted(removed):
            self.adapter_scheduler.remove(key)
        for key, (name, path) in offered.items():
            outcome = self.adapter_scheduler.load(
                key, Source(name, path, Offered(key)), replace=True
            )
            self.exchange()
            while not outcome.done():
                time.sleep(_POLL_SECONDS)
                self.exchange()
            if failure := outcome.result():
                logger.error("Adapter %r is not served: %s", name, printable(failure.message))
        for key in sorted(pinned & self.adapter_scheduler.cpu_cache.current.keys()):
            try:
                self.adapter_scheduler.pin(key)
            except AdapterError as error:  # whoever asked has had its answer
                logger.error("%s", error)
        self.exchange()
