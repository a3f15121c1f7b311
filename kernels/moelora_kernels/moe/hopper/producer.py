"""The warp group that takes items and loads their stages."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from moelora_kernels.launch.chaining import await_previous
from moelora_kernels.moe.expand import find_rows
from moelora_kernels.moe.hopper.ring import HALF, ONE_VALUE, await_empty, lines, view
from moelora_kernels.moe.sort import DOWN_UNITS, GATE_UP_UNITS, UNIT, load_tile, load_units
from moelora_kernels.table import DOWN, GATE, find_entry


@gluon.jit
def _announce(ring: gl.tuple, stage: gl.tensor, item: gl.tensor) -> None:
    ring[2].index(stage).store(gl.full([1], item, gl.int32, ONE_VALUE))


@gluon.jit
def _fill_without_tma(ring: gl.tuple, stage: gl.tensor) -> None:
    async_copy.mbarrier_arrive(ring[3].index(stage), increment_count=False)
    mbarrier.arrive(ring[3].index(stage))


@gluon.jit
def _load_base(
    ring: gl.tuple,
    step: gl.tensor,
    operands: gl.tuple,
    tile: gl.tuple,
    item: gl.tensor,
    S: gl.constexpr,
) -> None:
    """Interleaved weights come as a matrix with a gate's row and its up's side by side."""
    xs, ws, _, full, _ = ring
    x, weights, _, row_pairs, _, _, _, _, _ = operands
    expert, first_row, end_row, _, _ = tile
    IN_RUNS: gl.constexpr = not (S.IS_DOWN or S.INTERLEAVED)
    channel = expert * (2 * S.N if IN_RUNS else S.N) + item % S.BLOCKS * S.BLOCK_N
    second = channel + (S.N if IN_RUNS else HALF if S.IS_DOWN else 0)
    if not S.IS_DOWN:
        row = first_row + gl.arange(0, 128, gl.SliceLayout(1, lines(S.BLOCK_K // 8)))
        token = gl.load(row_pairs + row, row < end_row, 0) // S.TOP_K
        k = gl.arange(0, S.BLOCK_K, gl.SliceLayout(0, lines(S.BLOCK_K // 8)))
        gathered = x + token.to(gl.int64)[:, None] * S.K + k[None, :]
    for start in range(0, S.K, S.BLOCK_K):
        stage = await_empty(ring, step + start // S.BLOCK_K)
        if start == 0:
            _announce(ring, stage, item)
        ready, beside = full.index(stage), start + (S.K if S.INTERLEAVED else 0)
        mbarrier.expect(ready, (3 if S.IS_DOWN else 2) * 128 * 128)
        tma.async_copy_global_to_shared(weights, [channel, start], ready, ws.index(2 * stage))
        tma.async_copy_global_to_shared(weights, [second, beside], ready, ws.index(2 * stage + 1))
        if S.IS_DOWN:
            tma.async_copy_global_to_shared(x, [first_row, start], ready, xs.index(stage))
        else:
            inside = (row < end_row)[:, None]
            async_copy.async_copy_global_to_shared(xs.index(stage), gathered + start, inside)
        async_copy.mbarrier_arrive(ready, increment_count=False)


@gluon.jit
def _load_adapters(
    ring: gl.tuple,
    step: gl.tensor,
    operands: gl.tuple,
    tile: gl.tuple,
    item: gl.tensor,
    unit: gl.tensor,
    S: gl.constexpr,
) -> None:
    """64 lanes of shrunk inputs, zero in other slots' lanes, and of B, zero in the other half."""
    _, _, shrunk, _, row_slots, _, units, arena, table = operands
    expert, first_row, end_row, _, end_unit = tile
    dtype: gl.constexpr = shrunk.dtype.element_ty
    SHARE: gl.constexpr = S.UNITS * UNIT
    down, across = (
        gl.arange(0, 64, gl.SliceLayout(1, lines(8))),
        gl.arange(0, 64, gl.SliceLayout(0, lines(8))),
    )

    # All addresses are found before the wait, while the consumers still have stages in hand.
    row = first_row + gl.arange(0, 128, gl.SliceLayout(1, lines(8)))
    row_slot = gl.load(row_slots + row, row < end_row, -2)
    slot, first_rank = load_units(units, unit + down // UNIT % S.UNITS, end_unit)
    entry = find_entry(
        table, slot, expert, DOWN if S.IS_DOWN else GATE + down // SHARE, S.SLOT_STRIDE
    )
    b_rows, live = find_rows(entry, slot >= 0, first_rank + down % UNIT, S.N, 8)
    slot, first_rank = load_units(units, unit + across // UNIT % S.UNITS, end_unit)
    lanes = across // SHARE * S.MAX_RANK + first_rank + across % UNIT
    own = shrunk + row.to(gl.int64)[:, None] * (64 // SHARE * S.MAX_RANK) + lanes[None, :]
    stage = await_empty(ring, step)

    async_copy.async_copy_global_to_shared(
        view(ring[0], dtype, 128, 64).index(stage), own, row_slot[:, None] == slot[None, :]
    )
    for strip in gl.static_range(4):
        n = item % S.BLOCKS * S.BLOCK_N + strip * 64 % S.BLOCK_N + across
        mine = live if S.IS_DOWN else live & (down // SHARE == strip // 2)
        async_copy.async_copy_global_to_shared(
            view(ring[1], dtype, 64, 64).index(4 * stage + strip),
            arena + b_rows[:, None] + n[None, :],
            mine[:, None] & (n < S.N)[None, :],
        )
    _fill_without_tma(ring, stage)


@gluon.jit
def _item_in_turn(turn: gl.tensor, tile_count: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Its tile times BLOCKS, plus its block."""
    item = turn
    if S.GROUP > 1:
        first, within = turn // (S.GROUP * S.BLOCKS) * S.GROUP, turn % (S.GROUP * S.BLOCKS)
        tiles = gl.minimum(S.GROUP, tile_count - first)
        item = (first + within % tiles) * S.BLOCKS + within // tiles
    return item


@gluon.jit
def produce(
    ring: gl.tuple,
    operands: gl.tuple,
    counter: gl.tensor,
    tile_count: gl.tensor,
    S: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    """Announces item -1 at the end, and leaves the counter at zero."""
    item_count = tile_count * S.BLOCKS
    step, turn = 0, gl.atomic_add(counter, 1, sem="relaxed")
    while turn < item_count:
        item = _item_in_turn(turn, tile_count, S)
        tile = load_tile(operands[5], item // S.BLOCKS, DOWN_UNITS if S.IS_DOWN else GATE_UP_UNITS)
        _, first_row, end_row, first_unit, end_unit = tile
        if first_row < end_row:
            _load_base(ring, step, operands, tile, item, S)
            step += S.K // S.BLOCK_K
            await_previous(CHAINED)  # the shrink
            for unit in range(first_unit, end_unit, S.UNITS):
                _load_adapters(ring, step, operands, tile, item, unit, S)
                step += 1
        turn = gl.atomic_add(counter, 1, sem="relaxed")
    await_previous(CHAINED)
    if turn == item_count + gl.num_programs(0) - 1:  # the last program to ask
        gl.store(counter, 0)
    stage = await_empty(ring, step)
    _announce(ring, stage, -1)
    _fill_without_tma(ring, stage)
