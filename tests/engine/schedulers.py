"""Schedulers as users write them, for `scheduler_cls`."""

from vllm.v1.core.sched.scheduler import Scheduler


class Counting(Scheduler):
    steps = 0

    def schedule(self, *arguments, **options):
        self.steps += 1
        return super().schedule(*arguments, **options)


class OwnSchedule(Scheduler):
    """It stands for a copy of vLLM's method from before it asked about waiting requests."""

    def schedule(self, *arguments, **options):
        self._handle_blocked_waiting_request = lambda request: True
        hosts = getattr(Scheduler.schedule, "__wrapped__", Scheduler.schedule)
        return hosts(self, *arguments, **options)


class Unrelated:
    def __init__(self, **options):
        pass
