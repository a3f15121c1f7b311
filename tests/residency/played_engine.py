"""The real ledger and real pools, with the scheduler and the order of events in a test's hands."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import torch

from moelora_kernels.layer import LayerShape
from moelora_kernels.table import A_WORD, ENTRY_SHAPE
from moelora_plugin.adapters.packing import LayerShard, PackedAdapter
from moelora_plugin.pool import Pool
from moelora_plugin.residency.ledger import Ledger
from moelora_plugin.residency.orders import Drop, Evict, Failure, Place, Read, Shard, Source
from moelora_plugin.residency.versions import Ticket

SLOTS, POOL = 3, 12
_SHARDS = {"layer": LayerShard.whole(LayerShape(1, 1, 2, 2, torch.float32))}


@dataclass(frozen=True)
class File:
    stamp: int  # the value of every weight
    sizes: tuple[int, int]  # on each rank


@dataclass(eq=False)
class Request:
    ticket: Ticket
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
    def __init__(self, host_count=4, host_size=24):
        self.ledger = Ledger((SLOTS, POOL, POOL), (host_count, host_size, host_size))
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
        version = self.ledger.shelf.current.get(key)
        return version and self.held[version.number]

    def obey(self):
        in_use = {request.number for request in self.requests}
        for order in self.ledger.orders:
            match order:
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
        self.ledger.orders.clear()
        for request in self.requests:
            if file := self.current(request.ticket.key):
                request.acceptable.add(file.stamp)

    def finish_read(self, number):
        if file := self.reading.pop(number):
            self.held[number] = file
            results = [Shard(size, size, b"%d" % file.stamp) for size in file.sizes]
        else:
            results = [Shard(1, 1, b""), Failure("damaged on one rank")]
        self.ledger.finish_read(number, results)
        self.obey()

    def finish_copy(self, number):
        self.copying.remove(number)
        self.ledger.finish_placing(number, None)
        self.obey()

    def settle(self):
        self.obey()
        while self.reading or self.copying:
            if self.reading:
                self.finish_read(min(self.reading))
            else:
                self.finish_copy(min(self.copying))

    def load(self, key, replace=True, keep=False):
        outcome = self.ledger.load(key, self.source(key), replace=replace, keep=keep)
        self.obey()
        return outcome

    def submit(self, key, must_reload=False, group=None):
        ticket = self.ledger.enter(key, self.source(key), must_reload, group)
        acceptable = self.acceptable[group] if group else set()
        self.requests.append(Request(ticket, acceptable, group))
        self.obey()
        return self.requests[-1]

    def close(self, group):
        self.ledger.close([group])
        self.obey()

    def end(self, request):
        self.requests.remove(request)
        self.ledger.leave(request.ticket)
        self.obey()

    def running(self):
        return [request for request in self.requests if request.number]

    def schedule(self):
        self.steps += 1
        for request in [one for one in self.requests if not one.number]:
            is_admitted = self.ledger.admit(request.ticket, self.steps)
            self.obey()
            if is_admitted:
                request.number = request.ticket.version.number
                request.stamp = self.held[request.number].stamp
                assert request.stamp in request.acceptable
                assert request.number not in self.copying
                if group := request.group:
                    assert self.stamp_of_group.setdefault(group, request.stamp) == request.stamp
            elif request.ticket.failure:
                self.end(request)
