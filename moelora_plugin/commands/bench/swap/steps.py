"""Run the level: residency and the stall on one pair of engines, and Zipf traffic on another.

On SGLang the stall has engines of its own.
"""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from tqdm import tqdm

from moelora_plugin.commands.bench.presets import Model
from moelora_plugin.commands.bench.results import Results
from moelora_plugin.commands.bench.swap import pool_copy, resources
from moelora_plugin.commands.bench.swap.pair import Pair
from moelora_plugin.commands.bench.swap.plan import MAX_RANK, RANK, Plan
from moelora_plugin.commands.bench.swap.results import Residency, Stall, SwapRun, Throughput, Zipf
from moelora_plugin.commands.bench.weights import checkpoint


def _write(
    scratch: Path, model: Model, rank: int, layout: checkpoint.Layout = "per-expert"
) -> checkpoint.AdapterFile:
    folder, attention = Path(tempfile.mkdtemp(dir=scratch), "adapter"), model.attention_sizes
    return checkpoint.write_adapter(
        folder, model.preset, model.layers, rank, attention=attention, layout=layout
    )


def _stalls(plan: Plan, pair: Pair, adapter: Path) -> dict[str, Stall]:
    effects = pair.side_by_side("load", [adapter], 1)
    pair.side_by_side("decode_beside_load", plan.decoding, None)  # warms up
    timed = pair.in_turns("decode_beside_load", [(plan.decoding, adapter)] * plan.repeats)
    stalls = {}
    for kind, repeats in timed.items():
        gaps, floors, loads = map(list, zip(*repeats, strict=True))
        stalls[kind] = Stall(gaps, floors, loads, effects[kind][0])
    return stalls


def _stalls_in_turn(plan: Plan, scratch: Path, failures: list[str]) -> dict[str, Stall]:
    """One engine at a time, since two with all their slots would not fit in 80 GB."""
    adapter = _write(scratch, plan.model, RANK).folder
    stalls: dict[str, Stall] = {}
    for setup in plan.stall_setups:
        folder = Path(tempfile.mkdtemp(dir=scratch), "stall")
        with contextlib.closing(Pair([setup], folder, failures)) as engine:
            engine.ask_to_start()
            engine.answers()
            stalls |= _stalls(plan, engine, adapter)
    return stalls


def _throughputs(plan: Plan, pair: Pair, by_rank: dict[int, Path]) -> dict[str, Throughput]:
    traffic = plan.traffic
    folders = [by_rank[rank] for rank in traffic.adapter_ranks]
    effects = pair.side_by_side("load", folders, len(by_rank))
    pair.side_by_side("serve", traffic.draw(seed=0)[: traffic.clients])  # warms up
    before = pair.side_by_side("evictions")
    timed = pair.in_turns("serve", [(traffic.draw(1 + n),) for n in range(plan.repeats)])
    after = pair.side_by_side("evictions")
    return {
        kind: Throughput(
            pair.setups[kind].max_loras,
            reserved,
            [rate for rate, _ in timed[kind]],
            max(wait for _, wait in timed[kind]),
            effects[kind],
            None if after[kind] is None else after[kind] - before[kind],
        )
        for kind, reserved in pair.side_by_side("reserved_bytes").items()
    }


def run(plan: Plan, device: torch.device, results: Results, save: Callable[[], None]) -> None:
    """Adds to `results`, and calls `save` after each part."""
    resources.check(plan, Path(tempfile.gettempdir()), device)
    model, traffic = plan.model, plan.traffic
    zipf = Zipf(
        *(plan.zipf_layers, traffic.adapters, list(traffic.ranks)),
        *(traffic.clients, traffic.requests, {}),
    )
    copy = pool_copy.measure(model, device)
    torch.cuda.empty_cache()
    results.swap = swap = SwapRun(model.name, model.layers, RANK, MAX_RANK, copy, [], {}, zipf)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="moelora-bench-")))
        if plan.peer:
            swap.stalls.update(_stalls_in_turn(plan, scratch, results.failures))
            save()
        parts = {"residency": [plan.residency_setup]} if plan.peer else {"stall": plan.stall_setups}
        progress = stack.enter_context(tqdm(total=3, desc="swap", disable=None))
        first, second = (
            stack.enter_context(contextlib.closing(Pair(setups, scratch / name, results.failures)))
            for name, setups in (parts | {"zipf": plan.zipf_setups}).items()
        )

        def finish_part() -> None:
            save()
            progress.update()

        first.ask_to_start()  # the files are written meanwhile
        layouts: tuple[checkpoint.Layout, ...] = ("per-expert", "shared-outer")
        files = {layout: _write(scratch, model, RANK, layout) for layout in layouts}
        by_rank = {rank: _write(scratch, plan.zipf_model, rank).folder for rank in traffic.ranks}
        first.answers()
        if not plan.peer:
            swap.stalls.update(_stalls(plan, first, files["per-expert"].folder))
        finish_part()

        for layout, file in files.items():
            if fullest := first.alone("moelora", "fill_pool", file.folder):
                swap.residency.append(Residency(layout, file.weight_bytes, *fullest))
        first.close()
        finish_part()

        second.ask_to_start()
        second.answers()
        zipf.engines.update(_throughputs(plan, second, by_rank))
        finish_part()
