"""Time real engines. Those of a wave start side by side, and then take turns on a quiet GPU."""

import contextlib
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from moelora_plugin.bench import waves
from moelora_plugin.bench.fleet import Fleet
from moelora_plugin.bench.presets import SLOTS
from moelora_plugin.bench.results import NO_ADAPTER, EngineRow, EngineRun, Results
from moelora_plugin.bench.scenarios import DESCRIPTIONS, Case, EngineSpec, Pairing

_Turn = tuple[EngineSpec, bool]  # and whether its requests have adapters
_Times = dict[tuple[_Turn, Case], list[float]]  # milliseconds, by repeat


@dataclass(frozen=True)
class _Measured:
    pairing: Pairing
    times: _Times

    def base(self, case: Case) -> list[float]:
        return self.times[(self.pairing.base or self.pairing.contender, False), case]

    def pairs(self, case: Case, with_adapters: bool = True) -> Iterator[tuple[float, float]]:
        own = self.times[(self.pairing.contender, with_adapters), case]
        return zip(self.base(case), own, strict=True)

    def share(self, case: Case, with_adapters: bool = True) -> float:
        return round(statistics.median(b / own for b, own in self.pairs(case, with_adapters)), 4)

    def added(self, case: Case) -> float:
        return round(statistics.median(own - base for base, own in self.pairs(case)), 3)


def _turns(pairing: Pairing) -> list[_Turn]:
    contender = pairing.contender
    turns = [(pairing.base or contender, False), (contender, True)]
    return [*turns, (contender, False)] if contender.kind == "moelora" else turns


def _cases(wave: list[Pairing]) -> list[Case]:
    return list(dict.fromkeys(case for one in wave for case in one.contender.cases))


def _alternate(
    fleet: Fleet, wave: list[Pairing], repeats: int, tick: Callable[[], object]
) -> _Times:
    times: _Times = defaultdict(list)
    for case in _cases(wave):
        for repeat in range(repeats * case.rounds):
            live = [one for one in wave if all(spec in fleet.running for spec in one.engines)]
            wanted = [turn for one in live if case in one.contender.cases for turn in _turns(one)]
            turns = list(dict.fromkeys(wanted))
            first = repeat % max(1, len(turns))
            for spec, with_adapters in turns[first:] + turns[:first]:
                if spec in fleet.running:
                    with fleet.watching(spec):
                        taken = fleet.milliseconds(spec, case, with_adapters, seed=repeat + 1)
                        times[(spec, with_adapters), case].append(taken)
        tick()
    return times


def _summary(measured: dict[str, _Measured], fleet: Fleet, bandwidth: float) -> EngineRun:
    """`measured` is by the kind of engine, and has moelora's."""
    ours = measured["moelora"]
    spec, has_base = ours.pairing.contender, ours.pairing.base is not None
    assert spec.adapter is not None
    rows = []
    for case in spec.cases:
        base_ms = statistics.median(ours.base(case))
        read_ms = spec.adapter.bytes_read(case) / bandwidth / 1e3
        shares = {kind: one.share(case) for kind, one in measured.items()}
        shares["limit"] = round(base_ms / (base_ms + read_ms), 4)
        if has_base:
            shares[NO_ADAPTER] = ours.share(case, with_adapters=False)
        added = {kind: one.added(case) for kind, one in measured.items()}
        added["limit"] = round(read_ms, 3)
        rows.append(EngineRow(case.name, round(base_ms, 3), shares, added))
    engines = waves.engines_of(one.pairing for one in measured.values())
    against = "" if has_base else ", against base requests in the same engine"
    return EngineRun(
        *(spec.model.name, spec.model.layers, spec.adapter.rank, SLOTS),
        repeats=len(ours.base(spec.cases[0])) // spec.cases[0].rounds,
        rows=rows,
        facts={engine.kind: fleet.facts[engine] for engine in engines},
        loads=[row for engine in engines for row in fleet.loads.get(engine, [])],
        setting=DESCRIPTIONS[ours.pairing.scenario] + against,
    )


def _engines_with_timed_loads(pairings: list[Pairing]) -> list[EngineSpec]:
    """Of one scenario, since all other engines wait meanwhile."""
    scenario = "attention" if any(one.scenario == "attention" for one in pairings) else "experts"
    return [one.contender for one in pairings if one.scenario == scenario]


def run(
    pairings: list[Pairing],
    repeats: int,
    bandwidth: float,
    free_bytes: float,
    results: Results,
    save: Callable[[], None],
) -> None:
    """Adds to `results`, and calls `save` after each wave."""
    measured: dict[str, dict[str, _Measured]] = defaultdict(dict)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="moelora-bench-")))
        fleet = stack.enter_context(contextlib.closing(Fleet(scratch)))
        for spec in waves.engines_of(pairings):
            fleet.spawn(spec)
        if bases := [one.base for one in pairings if one.base]:
            fleet.share(bases[0].model)
        planned = waves.plan(pairings, fleet.shared, free_bytes)
        total = sum(1 + len(_cases(wave)) for wave in planned)
        progress = stack.enter_context(tqdm(total=total, desc="engine", disable=None))
        for wave in planned:
            fleet.bring_up(waves.engines_of(wave), _engines_with_timed_loads(pairings))
            progress.update()
            times = _alternate(fleet, wave, repeats, progress.update)
            for one in wave:
                if stopped := [spec.kind for spec in one.engines if spec not in fleet.running]:
                    results.failures.append(
                        f"scenario {one.scenario} lacks {one.contender.kind}'s figures: its "
                        f"{stopped[0]} engine stopped. If that ran out of memory, lower --layers"
                    )
                else:
                    measured[one.scenario][one.contender.kind] = _Measured(one, times)
            for scenario, by_kind in measured.items():
                if "moelora" in by_kind:
                    results.set_engine_run(scenario, _summary(by_kind, fleet, bandwidth))
            save()
