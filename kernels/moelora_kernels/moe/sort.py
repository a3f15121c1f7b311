"""Sort pairs by (expert, slot), and lay out the fused path's work, in one launch.

Rows are tiled by expert alone, so that base weights are read once however many adapters meet
in a tile. Adapter work is cut into *units* of 16 ranks of one slot. Each tile names the range of
units that its rows need, so work follows the real ranks of only the slots present.
"""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from moelora_kernels.launch.chaining import await_previous
from moelora_kernels.launch.direct import Launch, cdiv, next_power_of_2
from moelora_kernels.moe.layer import LoraLayer, Routing
from moelora_kernels.table import DOWN, GATE, UP, find_entry, load_rank

UNIT_RANKS = 16
UNIT = tl.constexpr(UNIT_RANKS)

# A tile is eight int32: expert, first row, end row, a spare, then the first and end unit of
# gate_up and of down. A unit is its slot << 16 | its index within that slot's rank.
TILE_WORDS = tl.constexpr(8)
GATE_UP_UNITS = tl.constexpr(4)
DOWN_UNITS = tl.constexpr(6)
_LOADS = tl.constexpr(4)  # in flight for each lane of a scan
_MARKS = tl.constexpr(32)


@dataclass(frozen=True)
class SortedPairs:
    """Rows past the routed pairs are not written."""

    pairs: torch.Tensor  # the pair of each row
    slots: torch.Tensor  # the slot of each row; the slot count for base rows
    bounds: torch.Tensor  # expert e has the rows from bounds[e] to bounds[e + 1]
    tiles: torch.Tensor
    units: torch.Tensor
    counter: torch.Tensor  # at zero, for a persistent GEMM to take its work from
    tile_rows: int


@triton.jit
def load_tile(
    tiles: tl.tensor, tile: tl.tensor, WHICH_UNITS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    record = tiles + tile * TILE_WORDS
    expert, first_row, end_row = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    first_unit, end_unit = tl.load(record + WHICH_UNITS), tl.load(record + WHICH_UNITS + 1)
    return expert, first_row, end_row, first_unit, end_unit


@triton.jit
def load_units(units: tl.tensor, unit: tl.tensor, end_unit: tl.tensor) -> tuple[tl.tensor, ...]:
    """The slot (-1 past the end) and the first rank of each unit."""
    code = tl.load(units + unit, unit < end_unit, -1)
    return code >> 16, (code & 0xFFFF) * UNIT


@triton.jit
def _write_units(
    units: tl.tensor, start: tl.tensor, rank: tl.tensor, key: tl.tensor, MAX_UNITS: tl.constexpr
) -> tl.tensor:
    count = tl.cdiv(rank, UNIT)
    first = start + tl.cumsum(count, 0) - count
    index = tl.arange(0, MAX_UNITS)[None, :]
    tl.store(units + first[:, None] + index, (key[:, None] << 16) | index, index < count[:, None])
    return count


@triton.jit
def _write_unit_range(
    words: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    is_past: tl.tensor,
    has_begun: tl.tensor,
) -> None:
    tl.store(words, start + tl.sum(tl.where(is_past, count[None, :], 0), 1), live)
    tl.store(words + 1, start + tl.sum(tl.where(has_begun, count[None, :], 0), 1), live)


@triton.jit
def _load_keys(
    slots: tl.tensor, pair: tl.tensor, live: tl.tensor, TOP_K: tl.constexpr, SLOTS: tl.constexpr
) -> tl.tensor:
    slot = tl.load(slots + pair // TOP_K, live, 0)
    return tl.where(live, tl.where((slot >= 0) & (slot < SLOTS), slot, SLOTS), -1)


@triton.jit
def _count(keys: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    return tl.histogram(tl.maximum(keys, 0), KEYS, keys >= 0)


@triton.jit
def _places_within_keys(keys: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """How many earlier lanes hold the same key. Each scan counts five keys, in 12 bits each."""
    places = tl.zeros(keys.shape, tl.int32)
    lowest = tl.min(tl.where(keys >= 0, keys, KEYS))
    while lowest < KEYS:
        counted = (keys >= lowest) & (keys < lowest + 5)
        shift = tl.where(counted, keys - lowest, 0).to(tl.int64) * 12
        seen = tl.cumsum(counted.to(tl.int64) << shift, 0) >> shift
        places = tl.where(counted, (seen & 0xFFF).to(tl.int32) - 1, places)
        lowest = tl.min(tl.where(keys >= lowest + 5, keys, KEYS))
    return places


@triton.jit
def _place_rows(
    row_pairs: tl.tensor, row_slots: tl.tensor, cursor: tl.tensor, pair: tl.tensor, slot: tl.tensor
) -> None:
    """After the row that `cursor` holds for each one's slot."""
    row = tl.gather(cursor, tl.maximum(slot, 0), 0) + _places_within_keys(slot, cursor.shape[0])
    tl.store(row_pairs + row, pair, slot >= 0)
    tl.store(row_slots + row, slot, slot >= 0)


@triton.jit
def _count_earlier(chosen: tl.tensor, expert: tl.tensor) -> tl.tensor:
    return tl.sum(((chosen >= 0) & (chosen < expert)).to(tl.int32), 0)


@triton.jit
def _list_own_pairs(
    experts: tl.tensor, unsorted: tl.tensor, expert: tl.tensor, pairs: tl.tensor, SCAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Into the rows that will be the expert's. Returns the first and the end."""
    lane, load = tl.arange(0, SCAN), tl.arange(0, _LOADS)[:, None]
    # The pairs of earlier experts are counted as the first chunk is marked, and here past that.
    earlier = tl.zeros((SCAN,), tl.int32)
    for first in range(_MARKS * SCAN, pairs, _LOADS * SCAN):
        p = first + load * SCAN + lane[None, :]
        earlier += _count_earlier(tl.load(experts + p, p < pairs, -1), expert)

    start, end = 0, 0
    for first in range(0, pairs, _MARKS * SCAN):
        # Scans across warps are slow, so each lane first marks its own finds, a bit for each load.
        marks, count = tl.zeros((SCAN,), tl.int32), tl.zeros((SCAN,), tl.int32)
        for step in range(0, tl.minimum(_MARKS, tl.cdiv(pairs - first, SCAN)), _LOADS):
            p = first + (step + load) * SCAN + lane[None, :]
            chosen = tl.load(experts + p, p < pairs, -1)
            mine = (chosen == expert).to(tl.int32)
            marks, count = marks | tl.sum(mine << (step + load), 0), count + tl.sum(mine, 0)
            earlier += _count_earlier(chosen, expert)
        if first == 0:
            start = tl.sum(earlier)
            end = start
        place = end + tl.cumsum(count, 0) - count
        for taken in range(tl.max(count)):
            lowest = marks & -marks
            exponent = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127
            tl.store(unsorted + place + taken, first + exponent * SCAN + lane, marks != 0)
            marks ^= lowest
        end += tl.sum(count)
    tl.debug_barrier()  # other threads read `unsorted` next
    return start, end


@triton.jit(do_not_specialize=["tokens", "tile_count"])
def _sort_pairs(
    experts: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    unsorted: tl.tensor,
    row_pairs: tl.tensor,
    row_slots: tl.tensor,
    bounds: tl.tensor,
    tiles: tl.tensor,
    units: tl.tensor,
    counter: tl.tensor,
    tokens: tl.tensor,
    tile_count: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    SLOTS: tl.constexpr,
    KEYS: tl.constexpr,
    TOP_K: tl.constexpr,
    MAX_UNITS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    SCAN: tl.constexpr,
    BLOCK: tl.constexpr,
    TILES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """experts [pairs] and slots [tokens] to row_pairs, row_slots [pairs], bounds, tiles, units.

    Grid: experts. No atomics, so the order is the same in every run.
    """
    await_previous(CHAINED)
    expert = tl.program_id(0)
    if expert == 0:
        tl.store(counter, 0)
        tl.store(bounds, 0)
    pairs = tokens * TOP_K
    key = tl.arange(0, KEYS)
    gate_rank = load_rank(find_entry(table, key, expert, GATE, SLOT_STRIDE), key < SLOTS)
    up_rank = load_rank(find_entry(table, key, expert, UP, SLOT_STRIDE), key < SLOTS)
    down_rank = load_rank(find_entry(table, key, expert, DOWN, SLOT_STRIDE), key < SLOTS)

    lane = tl.arange(0, BLOCK)
    if pairs <= BLOCK:  # a small batch waits on latency, so it is read once, into registers
        chosen = tl.load(experts + lane, lane < pairs, -1)
        own = tl.where(chosen == expert, _load_keys(slots, lane, lane < pairs, TOP_K, SLOTS), -1)
        start = _count_earlier(chosen, expert)
        counts = _count(own, KEYS)
        end = start + tl.sum(counts)
        _place_rows(row_pairs, row_slots, start + tl.cumsum(counts, 0) - counts, lane, own)
    else:
        start, end = _list_own_pairs(experts, unsorted, expert, pairs, SCAN)
        counts = tl.zeros((KEYS,), tl.int32)
        for first in range(start, end, BLOCK):
            pair = tl.load(unsorted + first + lane, first + lane < end, 0)
            counts += _count(_load_keys(slots, pair, first + lane < end, TOP_K, SLOTS), KEYS)
        cursor = start + tl.cumsum(counts, 0) - counts
        for first in range(start, end, BLOCK):
            pair = tl.load(unsorted + first + lane, first + lane < end, 0)
            slot = _load_keys(slots, pair, first + lane < end, TOP_K, SLOTS)
            _place_rows(row_pairs, row_slots, cursor, pair, slot)
            cursor += _count(slot, KEYS)
    tl.store(bounds + expert + 1, end)
    run_end = start + tl.cumsum(counts, 0)
    run_start = run_end - counts

    gate_up_start = expert * 2 * SLOTS * MAX_UNITS
    down_start = gate_up_start + SLOTS * MAX_UNITS
    gate_up_rank = tl.where(counts > 0, tl.maximum(gate_rank, up_rank), 0)
    gate_up_units = _write_units(units, gate_up_start, gate_up_rank, key, MAX_UNITS)
    down_units = _write_units(units, down_start, tl.where(counts > 0, down_rank, 0), key, MAX_UNITS)

    # Numbering tiles from the row count needs no other expert's tile count. It leaves at most
    # one empty tile for each expert, and the last expert marks the unused ones empty.
    first_tile = tl.minimum(start, start // TILE_ROWS + expert)
    end_tile = first_tile + tl.cdiv(end - start, TILE_ROWS)
    is_last = expert == tl.num_programs(0) - 1
    next_tile = tl.where(is_last, tile_count, tl.minimum(end, end // TILE_ROWS + expert + 1))
    for first in range(end_tile, next_tile, BLOCK):
        for word in tl.static_range(3):
            tl.store(tiles + (first + lane) * TILE_WORDS + word, 0, first + lane < next_tile)
    for first in range(first_tile, end_tile, TILES):
        tile = first + tl.arange(0, TILES)
        live = tile < end_tile
        first_row = start + (tile - first_tile) * TILE_ROWS
        end_row = tl.minimum(first_row + TILE_ROWS, end)
        record = tiles + tile * TILE_WORDS
        tl.store(record, expert, live)
        tl.store(record + 1, first_row, live)
        tl.store(record + 2, end_row, live)
        is_past = run_end[None, :] <= first_row[:, None]
        begun = run_start[None, :] < end_row[:, None]
        _write_unit_range(
            record + GATE_UP_UNITS, live, gate_up_start, gate_up_units, is_past, begun
        )
        _write_unit_range(record + DOWN_UNITS, live, down_start, down_units, is_past, begun)


@functools.cache
def _sort_launch(
    top_k: int, slots: int, slot_stride: int, max_units: int, tile_rows: int, scan: int
) -> Launch:
    warps = min(16, max(1, scan // (256 if scan <= 1024 else 512)))
    return Launch(
        _sort_pairs,
        SLOT_STRIDE=slot_stride,
        SLOTS=slots,
        KEYS=max(32, next_power_of_2(slots + 1)),  # a histogram needs a warp's width
        TOP_K=top_k,
        MAX_UNITS=max_units,
        TILE_ROWS=tile_rows,
        SCAN=scan,
        BLOCK=64 * warps,
        TILES=warps,
        num_warps=warps,
    )


def sort_pairs(layer: LoraLayer, routing: Routing, tile_rows: int, scan: int) -> SortedPairs:
    shape, pairs, new = layer.shape, routing.pairs, routing.experts.new_empty
    max_rank = max(layer.max_gate_up_rank, layer.max_down_rank)
    max_units = next_power_of_2(cdiv(max_rank, UNIT_RANKS))
    tile_count = min(pairs, pairs // tile_rows + shape.experts)
    order = SortedPairs(
        pairs=new(pairs),
        slots=new(pairs),
        bounds=new(shape.experts + 1),
        tiles=new((tile_count, TILE_WORDS.value)),
        units=new(shape.experts * 2 * layer.slots * max_units),
        counter=new(1),
        tile_rows=tile_rows,
    )
    _sort_launch(shape.top_k, layer.slots, layer.table.stride(0), max_units, tile_rows, scan)(
        shape.experts,
        *(routing.experts, routing.slots, layer.table, new(pairs)),
        *(order.pairs, order.slots, order.bounds, order.tiles, order.units, order.counter),
        *(routing.tokens, tile_count),
    )
    return order
