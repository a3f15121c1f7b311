"""The pool under any order of placing and releasing."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from moelora_kernels.moe.layer import LayerShape, LoraLayer
from moelora_kernels.table import A_WORD, Target, read_factors
from moelora_plugin.adapters import cpu_memory
from moelora_plugin.adapters.canonical import Factors
from moelora_plugin.adapters.ranks import RankLimits
from moelora_plugin.adapters.shards.expert_shard import ExpertShard
from moelora_plugin.adapters.shards.packing import largest_adapter, pack
from moelora_plugin.errors import SetupError
from moelora_plugin.pool.arena import Pool

SHAPE = LayerShape(experts=2, top_k=1, hidden=3, width=2, dtype=torch.float32)
SHARDS = {"first": ExpertShard.whole(SHAPE), "second": ExpertShard.whole(SHAPE)}
SLOTS = 4
RANK_ELEMENTS = SHAPE.experts * (SHAPE.hidden + SHAPE.width)
CAPACITY = 14 * RANK_ELEMENTS
PLACES = list(itertools.product(SHARDS, Target))


def make_pool(elements=CAPACITY):
    return Pool(SHARDS, SLOTS, elements, SHAPE.dtype, torch.device("cpu"))


def make_factors(target, rank, seed=0, a=None):
    sizes = (SHAPE.hidden, SHAPE.width)
    inputs, outputs = reversed(sizes) if target is Target.DOWN else sizes
    generator = torch.Generator().manual_seed(seed)
    if a is None:
        a = torch.randn(SHAPE.experts, rank, inputs, generator=generator)
    b = torch.randn(SHAPE.experts, outputs, rank, generator=generator)
    return Factors(target, range(SHAPE.experts), a, b, seed + 0.5, target.name)


def packed(factors):
    """From factors by (layer, target)."""
    layers = {name: [f for (at, _), f in factors.items() if at == name] for name in SHARDS}
    return pack(layers, SHARDS, SHAPE.dtype)


def assert_holds(pool, slot, factors):
    for name, target in PLACES:
        layer = LoraLayer(SHAPE, pool.arena, pool.tables[name], 0, 0)
        expected = factors.get((name, target))
        for expert in range(SHAPE.experts):
            a, b, scale = read_factors(layer, slot, expert, target)
            if expected is None:
                assert len(a) == 0
            else:
                assert torch.equal(a, expected.a[expert])
                assert torch.equal(b, expected.b[expert].T)
                assert scale == expected.scale


class PoolMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool = make_pool()
        self.addresses = self.current_addresses()
        self.residents = {}
        self.seeds = itertools.count()

    def current_addresses(self):
        return [tensor.data_ptr() for tensor in (self.pool.arena, *self.pool.tables.values())]

    def room(self):
        ranks = [one.rank for factors in self.residents.values() for one in factors.values()]
        return CAPACITY - sum(ranks) * RANK_ELEMENTS

    @initialize(ranks=st.lists(st.integers(1, 3), min_size=SLOTS, max_size=SLOTS))
    def start_crowded(self, ranks):
        """From an empty pool, random steps seldom leave a gap."""
        for slot, rank in enumerate(ranks):
            self.place(slot, {PLACES[slot]: rank})

    @rule(
        slot=st.integers(0, SLOTS - 1),
        ranks=st.dictionaries(st.sampled_from(PLACES), st.integers(1, 4), max_size=3),
    )
    def place(self, slot, ranks):
        factors = {at: make_factors(at[1], rank, next(self.seeds)) for at, rank in ranks.items()}
        if slot in self.residents or sum(ranks.values()) * RANK_ELEMENTS > self.room():
            with pytest.raises(ValueError, match=r"is taken|do not fit"):
                self.pool.place(slot, packed(factors))
        else:
            self.pool.place(slot, packed(factors))
            self.residents[slot] = factors

    @precondition(lambda self: self.room() and len(self.residents) < SLOTS)
    @rule()
    def fill_exactly(self):
        """Needs every gap at once, and so a compaction whenever there are two."""
        slot = min(set(range(SLOTS)) - set(self.residents))
        self.place(slot, {PLACES[-1]: self.room() // RANK_ELEMENTS})

    @rule(slot=st.integers(0, SLOTS - 1))
    def release(self, slot):
        self.pool.release(slot)
        self.residents.pop(slot, None)

    @invariant()
    def every_slot_reads_back_intact(self):
        """No two factors are equal, so an overlap shows here too."""
        for slot in range(SLOTS):
            assert_holds(self.pool, slot, self.residents.get(slot, {}))

    @invariant()
    def nothing_leaks_and_nothing_is_reallocated(self):
        assert self.pool.free_elements == self.room()
        assert self.current_addresses() == self.addresses


TestAnyOrder = PoolMachine.TestCase
TestAnyOrder.settings = settings(
    derandomize=True, deadline=None, max_examples=40, stateful_step_count=30
)


def test_residents_move_only_when_no_gap_is_large_enough():
    pool = make_pool()

    def place(slot, rank):
        factors = {PLACES[0]: make_factors(Target.GATE, rank, seed=slot)}
        pool.place(slot, packed(factors))
        return factors

    def start(slot):
        return int(pool.tables["first"][slot, 0, Target.GATE, A_WORD]) // RANK_ELEMENTS

    place(0, 2)
    kept = place(1, 9)
    pool.release(0)
    place(2, 2)
    assert (start(2), start(1)) == (0, 2)
    pool.release(2)
    last = place(3, 5)
    assert (start(1), start(3)) == (0, 9)
    assert_holds(pool, 1, kept)
    assert_holds(pool, 3, last)


@pytest.mark.gpu
def test_a_background_copy_leaves_the_current_stream_free_and_arrives_whole():
    weights = cpu_memory.reserve(2**29, SHAPE.dtype).fill_(3)  # tens of milliseconds of copying
    adapter = replace(packed({}), data=weights)
    cpu_memory.pin(weights, adapter)
    pool = Pool(SHARDS, SLOTS, len(weights), SHAPE.dtype, torch.device("cuda"))
    inputs, uploaded = torch.ones(256, pin_memory=True), torch.zeros(256, device="cuda")
    pool.place(0, packed({}))  # so that torch has pinned memory at hand for a table
    pool.release(0)
    torch.cuda.synchronize()

    pool.place(0, adapter, background=True)
    uploaded.copy_(inputs)  # returns once it is there
    assert not pool.is_ready(0)
    while not pool.is_ready(0):
        pass
    assert pool.arena.eq(3).all()


@pytest.mark.gpu
def test_a_write_may_span_two_pinned_pieces():
    weights = cpu_memory.reserve(2**25, SHAPE.dtype)
    adapter, edge = replace(packed({}), data=weights), len(cpu_memory.pieces(weights)[0])
    cpu_memory.pin(weights, adapter)
    pool = Pool(SHARDS, SLOTS, len(weights), SHAPE.dtype, torch.device("cuda"))
    pool.place(0, adapter)
    pool.write(0, edge - 2**19, torch.ones(2**20, device="cuda"))
    assert weights.count_nonzero() == 2**20 and torch.equal(weights, pool.arena.cpu())


@pytest.mark.parametrize("limits", [RankLimits(4, 4), RankLimits(4, 8)])
def test_the_default_size_is_that_of_the_largest_adapter_admitted(limits):
    separate = {at: make_factors(at[1], limits.rank, seed) for seed, at in enumerate(PLACES)}
    fused = dict(separate)
    for name in SHARDS:
        gate = fused[name, Target.GATE] = make_factors(Target.GATE, limits.fused_gate_up_rank)
        fused[name, Target.UP] = make_factors(Target.UP, gate.rank, 99, a=gate.a)
    largest = max(len(packed(factors).data) for factors in (separate, fused))
    assert largest_adapter(SHARDS, limits) == largest


def test_a_pool_beyond_the_memory_is_refused_with_the_remedy():
    with pytest.raises(SetupError, match=r"GiB.*Lower MOELORA_POOL_GB"):
        make_pool(2**58)
