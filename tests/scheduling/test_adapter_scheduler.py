"""Loads, replacements, pins and requests in any order, on two ranks whose shards differ."""

import contextlib
import itertools
import re

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from played_engine import POOL, SLOTS, PlayedEngine

from moelora_plugin.errors import AdapterError
from moelora_plugin.scheduling.adapter_scheduler import PATIENCE_STEPS, READ_AHEAD, AdapterScheduler
from moelora_plugin.scheduling.messages import Read, Shard, Source

KEYS = range(1, 7)
keys, picks = st.sampled_from(KEYS), st.integers(0, 99)
sizes = st.tuples(st.integers(1, 7), st.integers(1, 7))


def pick(items, index):
    return list(items)[index % len(items)]


class SchedulerMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.engine = PlayedEngine()
        self.pinned = set()
        self.resident_pins = set()
        self.groups, self.labels = {}, map(str, itertools.count())  # the open one, by id

    @initialize(all_sizes=st.lists(sizes, min_size=len(KEYS), max_size=len(KEYS)))
    def start_busy(self, all_sizes):
        for key, size in zip(KEYS, all_sizes, strict=True):
            self.engine.write(key, *size)
            self.engine.submit(key)
        self.advance()
        self.pin(KEYS[0])

    @rule(key=keys, size=sizes | st.sampled_from([(), (1, POOL + 1), (POOL, 1)]), now=st.booleans())
    def rewrite(self, key, size, now):
        self.engine.write(key, *size)
        if now:
            self.engine.load(key)

    @rule(key=keys, replace=st.booleans(), keep=st.booleans())
    def load(self, key, replace, keep):
        self.engine.load(key, replace, keep and replace)

    @rule(key=keys)
    def remove(self, key):
        self.pinned.discard(key)
        self.engine.adapter_scheduler.remove(key)
        self.engine.execute()

    @rule(key=keys)
    def pin(self, key):
        with contextlib.suppress(AdapterError):
            self.engine.adapter_scheduler.pin(key)
            self.pinned.add(key)
        self.engine.execute()

    @rule(key=keys, must_reload=st.sampled_from([False, False, True]))
    def submit(self, key, must_reload):
        self.engine.submit(key, must_reload)

    @rule(key=st.sampled_from(KEYS[:3]), is_last=st.booleans())
    def submit_a_part(self, key, is_last):
        self.engine.submit(key, group=self.groups.setdefault(key, next(self.labels)))
        if is_last:
            self.engine.close(self.groups.pop(key))

    @precondition(lambda self: self.engine.requests)
    @rule(index=picks)
    def end_or_hang_up(self, index):
        self.engine.end(pick(self.engine.requests, index))

    @rule(skipped=st.sampled_from([0, PATIENCE_STEPS]))
    def schedule(self, skipped):
        self.engine.steps += skipped
        self.engine.schedule()

    @rule()
    def turn_over(self):
        for request in self.engine.running():
            self.engine.end(request)
        self.advance()

    @rule()
    def advance(self):
        for _ in range(2):
            self.engine.schedule()
            self.engine.settle()
        self.engine.schedule()

    @precondition(lambda self: self.engine.reading)
    @rule(index=picks)
    def finish_read(self, index):
        engine = self.engine
        kept = {
            key for key, one in engine.adapter_scheduler.cpu_cache.current.items() if one.is_kept
        }
        before = (
            dict(engine.adapter_scheduler.cpu_cache.current),
            engine.adapter_scheduler.statistics()["loads"],
        )
        engine.finish_read(pick(engine.reading, index))
        assert kept <= engine.adapter_scheduler.cpu_cache.current.keys()
        if engine.adapter_scheduler.statistics()["loads"] == before[1]:
            assert engine.adapter_scheduler.cpu_cache.current == before[0], (
                "a refusal changed something"
            )

    @precondition(lambda self: self.engine.copying)
    @rule(index=picks)
    def finish_copy(self, index):
        self.engine.finish_copy(pick(sorted(self.engine.copying), index))

    @invariant()
    def no_two_overlap_and_none_in_use_is_gone(self):
        engine = self.engine
        numbers = {*filter(None, engine.ranks[0].slots), *(one.number for one in engine.running())}
        for number in numbers:
            file = engine.held[number]
            for rank, size in zip(engine.ranks, file.sizes, strict=True):
                assert rank.weights(number, size) == [file.stamp] * size

    @invariant()
    def a_pinned_adapter_stays(self):
        numbers = {
            self.engine.adapter_scheduler.cpu_cache.current[key].number for key in self.pinned
        }
        self.resident_pins = (self.resident_pins | set(self.engine.ranks[0].slots)) & numbers
        assert self.resident_pins <= set(self.engine.ranks[0].slots)

    @invariant()
    def the_books_agree_with_the_workers(self):
        engine, figures = self.engine, self.engine.adapter_scheduler.statistics()
        assert figures["pool_free_bytes"] == tuple(r.pool.free_elements for r in engine.ranks)
        assert engine.held.keys() == {one.number for one in engine.adapter_scheduler.cpu_cache}
        assert (
            len(engine.held)
            <= 2 * engine.adapter_scheduler.cpu_cache.capacity[0] + SLOTS + READ_AHEAD + 1
        )

    def teardown(self):
        engine = self.engine
        for group in self.groups.values():
            engine.close(group)
        for _ in range(2 * len(engine.requests) + 3):
            self.turn_over()
        assert not engine.requests, "a request waits for ever"
        engine.settle()
        for key in KEYS:
            self.remove(key)
        assert not engine.held
        assert [rank.pool.free_elements for rank in engine.ranks] == [POOL, POOL]


TestAnyOrder = SchedulerMachine.TestCase
TestAnyOrder.settings = settings(
    derandomize=True, deadline=None, max_examples=120, stateful_step_count=50
)


def loaded(*all_sizes, **options):
    engine = PlayedEngine(**options)
    for key, size in enumerate(all_sizes, 1):
        engine.write(key, size, size)
        engine.load(key)
        engine.settle()
    return engine


def residents(engine):
    current = engine.adapter_scheduler.cpu_cache.current
    return {key for key, one in current.items() if one.number in engine.ranks[0].slots}


def serve(engine, key):
    request = engine.submit(key)
    while not (request.number or request.lease.failure):
        engine.schedule()
        engine.settle()
    return request


def test_the_least_recently_used_make_room_and_only_as_many_as_needed():
    engine = loaded(4, 4, 4, 7)
    assert residents(engine) == {3, 4}
    for key in (3, 1):
        engine.end(serve(engine, key))
    assert residents(engine) == {3, 1}
    assert engine.adapter_scheduler.statistics()["evictions"] == 3


def test_a_large_adapter_is_not_starved_by_a_stream_of_small_ones():
    engine = loaded(3, 3, 3, POOL - 3)
    for key in (1, 2, 3):
        serve(engine, key)
    large, served = engine.submit(4), 0
    for _ in range(PATIENCE_STEPS + 4):
        leaving = engine.running()
        for key in (1, 2, 3):  # each adapter always has a request
            engine.submit(key)
        engine.schedule()
        engine.settle()
        if large.number:
            break
        for request in leaving:
            engine.end(request)
            served += 1
    assert large.number and served > 2 * PATIENCE_STEPS


def test_requests_keep_the_version_that_they_came_for():
    engine = loaded(5)
    old, running, waiting = engine.current(1), serve(engine, 1), engine.submit(1)
    engine.write(1, 5, 5)
    engine.load(1)
    engine.settle()
    later = serve(engine, 1)
    assert running.stamp == waiting.stamp == old.stamp != later.stamp
    for request in (running, waiting):
        engine.end(request)
    assert list(engine.held) == [later.number]


def test_a_reload_that_changes_nothing_takes_no_second_slot():
    engine = loaded(5)
    first = serve(engine, 1)
    engine.load(1)
    engine.settle()
    assert serve(engine, 1).number == first.number


def test_host_memory_is_bounded_in_bytes():
    engine = loaded(6, 6, 6, host_count=9, cpu_size=13)
    assert set(engine.adapter_scheduler.cpu_cache.current) == {2, 3}


@pytest.mark.parametrize(
    ("options", "words"),
    [({"host_count": 2}, "--max-cpu-loras"), ({"cpu_size": 11}, "4 bytes.* 3 .*MOELORA_HOST_GB")],
)
def test_adapters_with_no_file_are_refused_rather_than_dropped(options, words):
    engine, outcomes = PlayedEngine(**options), []
    for key in (1, 2, 3, 2):
        engine.write(key, 4, 4)
        outcomes.append(engine.load(key, keep=True))
        engine.settle()
    first, second, third, replacement = (outcome.result() for outcome in outcomes)
    assert first is second is replacement is None
    assert re.search(words, third.message)

    engine.end(serve(engine, 3))  # from its file, on a full cache
    assert {1, 2} <= engine.adapter_scheduler.cpu_cache.current.keys()


def test_a_second_read_must_find_what_was_loaded():
    engine = loaded(3, 3, 3, host_count=2)
    first = engine.files[1]
    engine.write(1, 3, 3)
    assert "other weights" in serve(engine, 1).lease.failure.message
    engine.files[1], later = first, engine.files[1]
    assert serve(engine, 1).stamp == first.stamp
    engine.files[1] = later
    engine.adapter_scheduler.remove(1)  # the id is free for anything
    assert serve(engine, 1).stamp == later.stamp


@pytest.mark.parametrize("is_dropped", [False, True])
def test_the_later_parts_of_a_request_never_get_a_replacement(is_dropped):
    engine = loaded(3, 3, 3, host_count=3)
    first = engine.submit(1, group="request")
    engine.schedule()
    engine.end(first)
    for key in (2, 3, 4) if is_dropped else ():
        engine.write(key, 3, 3)
        engine.load(key)
        engine.settle()
    engine.write(1, 3, 3)
    engine.load(1)
    engine.settle()
    second = engine.submit(1, group="request")
    assert serve(engine, 1).stamp != first.stamp
    if is_dropped:
        assert "replaced while this request ran" in second.lease.failure.message
    else:
        assert second.stamp == first.stamp


def test_reads_that_stall_leave_room_for_others():
    engine = PlayedEngine()
    for key in range(1, READ_AHEAD + 2):
        engine.submit(key)
    engine.schedule()
    assert len(engine.reading) == READ_AHEAD
    engine.adapter_scheduler.reads.stalled = set(engine.reading)
    engine.schedule()
    assert len(engine.reading) == READ_AHEAD + 1


@pytest.mark.parametrize("is_agreed", [False, True])
def test_a_load_on_several_engines_takes_effect_only_once_they_agree(is_agreed):
    engine = loaded(3)
    old = engine.files[1]
    engine.write(1, 3, 3)
    outcome = engine.adapter_scheduler.load(1, engine.source(1), replace=True, stage="load")
    engine.settle()
    assert outcome.result(0) is None and engine.current(1) == old
    assert engine.adapter_scheduler.conclude("load", is_agreed, ["begun on another engine"]) is None
    engine.settle()
    assert engine.current(1) == (engine.files[1] if is_agreed else old)
    lease = engine.adapter_scheduler.enter(1, engine.source(1), group="begun on another engine")
    assert engine.held[lease.version.number] == old


@pytest.mark.parametrize(
    ("digests", "is_loaded"), [([(b"a", b"b"), (b"b", b"b")], True), ([(b"a", b"b")] * 3, False)]
)
def test_ranks_that_met_different_saves_read_again(digests, is_loaded):
    adapter_scheduler = AdapterScheduler((1, 9, 9), (1, 9, 9))
    outcome = adapter_scheduler.load(1, Source("policy", "latest"), replace=True)
    for pair in digests:
        assert not adapter_scheduler.cpu_cache.current
        *_, read = (command for command in adapter_scheduler.commands if isinstance(command, Read))
        adapter_scheduler.finish_read(read.number, [Shard(1, 1, b"", digest) for digest in pair])
    failure = outcome.result(0)
    assert bool(adapter_scheduler.cpu_cache.current) == is_loaded
    assert failure is None if is_loaded else "different bytes" in failure.message
