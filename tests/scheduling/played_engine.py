"""The real adapter scheduler and real pools. A test plays the engine, and orders the events."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import torch

from moelora_kernels.moe.layer import LayerShape
from moelora_kernels.table import A_WORD, ENTRY_SHAPE
from moelora_plugin.adapters.shards.expert_shard import ExpertShard
from moelora_plugin.adapters.shards.packing import PackedAdapter
from moelora_plugin.pool.arena import Pool
from moelora_plugin.scheduling.adapter_scheduler import AdapterScheduler
from moelora_plugin.scheduling.messages import Drop, Evict, Failure, Place, Read, Shard, Source
from moelora_plugin.scheduling.versions import Lease

SLOTS, POOL = 3, 12
_SHARDS = {"layer": ExpertShard.whole(LayerShape(1, 1, 2, 2, torch.float32))}


@dataclass(frozen=True)
class File:
    stamp: int  # the value of every weight
    sizes: tuple[int, int]  # on each rank


@dataclass(eq=False)
class Request:
    lease: Lease
    acceptable: set[int]  # the stamps that its id has stood for since it came
    group: str | None = None
    number: int | None = None  # of the version that it runs on
    stamp: int | None = None


class Rank:
    def __init__(self):
        self.pool = Pool(_SHARDS, SLOTS, POOL, torch.float32, torch.device("cpu"))
        self.slots = [None] * SLOTS

    def place(self, number, stamp, size):
        table = torch.zeros(1, *ENTRY_SHAPE, dtype=torch.int64)
        slot = self.slots.index(None)
        self.pool.place(slot, PackedAdapter(torch.full([size], float(stamp)), table, b""))
        self.slots[slot] = number

    def evict(self, number):
        slot = self.slots.index(number)
        self.pool.release(slot)
        self.slots[slot] = None

    def weights(self, number, size):
        start = int(self.pool.tables["layer"][self.slots.index(number), 0, 0, A_WORD])
        return self.pool.arena[start : start + size].tolist()


class PlayedEngine:
    def __init__(self, host_count=4, cpu_size=24):
        self.adapter_scheduler = AdapterScheduler(
            (SLOTS, POOL, POOL), (host_count, cpu_size, cpu_size)
        )
        self.ranks = Rank(), Rank()
        self.files, self.stamps, self.steps = {}, itertools.count(1), 0
        self.reading, self.held, self.copying = {}, {}, set()  # by number
        self.requests = []
        self.acceptable, self.stamp_of_group = defaultdict(set), {}  # by group

    def write(self, key, *sizes):
        """With no sizes, a damaged file."""
        self.files[key] = File(next(self.stamps), sizes) if sizes else None

    def source(self, key):
        return Source(f"adapter {key}", str(key))

    def current(self, key):
        version = self.adapter_scheduler.cpu_cache.current.get(key)
        return version and self.held[version.number]

    def execute(self):
        in_use = {request.number for request in self.requests}
        for command in self.adapter_scheduler.commands:
            match command:
                case Read(number, source):
                    self.reading[number] = self.files.get(int(source.path))
                case Place(number):
                    file = self.held[number]
                    for rank, size in zip(self.ranks, file.sizes, strict=True):
                        rank.place(number, file.stamp, size)
                    self.copying.add(number)
                case Evict(number):
                    assert number not in {*in_use, *self.copying}
                    for rank in self.ranks:
                        rank.evict(number)
                case Drop(number):
                    assert number not in self.ranks[0].slots
                    self.held.pop(number, None)
        self.adapter_scheduler.commands.clear()
        for request in self.requests:
            if file := self.current(request.lease.key):
                request.acceptable.add(file.stamp)

    def finish_read(self, number):
        if file := self.reading.pop(number):
            self.held[number] = file
            results = [Shard(size, size, b"%d" % file.stamp) for size in file.sizes]
        else:
            results = [Shard(1, 1, b""), Failure("damaged on one rank")]
        self.adapter_scheduler.finish_read(number, results)
        self.execute()

    def finish_copy(self, number):
        self.copying.remove(number)
        self.adapter_scheduler.finish_placing(number, None)
        self.execute()

    def settle(self):
        self.execute()
        while self.reading or self.copying:
            if self.reading:
                self.finish_read(min(self.reading))
            else:
                self.finish_copy(min(self.copying))

    def load(self, key, replace=True, keep=False):
        outcome = self.adapter_scheduler.load(key, self.source(key), replace=replace, keep=keep)
        self.execute()
        return outcome

    def submit(self, key, must_reload=False, group=None):
        lease = self.adapter_scheduler.enter(key, self.source(key), must_reload, group)
        acceptable = self.acceptable[group] if group else set()
        self.requests.append(Request(lease, acceptable, group))
        self.execute()
        return self.requests[-1]

    def close(self, group):
        self.adapter_scheduler.close([group])
        self.execute()

    def end(self, request):
        self.requests.remove(request)
        self.adapter_scheduler.leave(request.lease)
        self.execute()

    def running(self):
        return [request for request in self.requests if request.number]

    def schedule(self):
        self.steps += 1
        for request in [one for one in self.requests if not one.number]:
            is_admitted = self.adapter_scheduler.admit(request.lease, self.steps)
            self.execute()
            if is_admitted:
                request.number = request.lease.version.number
                request.stamp = self.held[request.number].stamp
                assert request.stamp in request.acceptable
                assert request.number not in self.copying
                if group := request.group:
                    assert self.stamp_of_group.setdefault(group, request.stamp) == request.stamp
            elif request.lease.failure:
                self.end(request)
