"""Time real engines. Those of a group start side by side, and then take turns on a quiet GPU."""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from moelora_plugin.commands.bench.engine import grouping
from moelora_plugin.commands.bench.engine.cases import Case
from moelora_plugin.commands.bench.engine.scenarios import DESCRIPTIONS, EngineSpec, Pairing
from moelora_plugin.commands.bench.engine.servers import Servers
from moelora_plugin.commands.bench.presets import SLOTS
from moelora_plugin.commands.bench.results import (
    DEFAULT_BASE,
    NO_ADAPTER,
    EngineRow,
    EngineRun,
    Results,
    Serving,
)
from moelora_plugin.commands.bench.weights.shared_weights import SHAREABLE

_Turn = tuple[EngineSpec, bool]  # and whether its requests have adapters
_Times = dict[tuple[_Turn, Case], list[tuple[float, Serving]]]  # milliseconds first, by repeat


@dataclass(frozen=True)
class _Measured:
    pairing: Pairing
    times: _Times

    def of(self, spec: EngineSpec, case: Case, with_adapters: bool = False) -> np.ndarray:
        return np.array([taken for taken, _ in self.times[(spec, with_adapters), case]])

    def serving(self, turn: _Turn, case: Case) -> Serving:
        repeats = [astuple(serving) for _, serving in self.times[turn, case]]
        return Serving(*np.median(repeats, axis=0).round(2).tolist())


def _turns(pairing: Pairing) -> dict[str, _Turn]:
    """By the name of each one's column."""
    own = pairing.contender
    turns = {"base": (pairing.base, False), own.kind: (own, bool(own.adapters))}
    return turns | {NO_ADAPTER: (own, False)} if own.kind == "moelora" else turns


def _cases(group: list[Pairing]) -> list[Case]:
    return list(dict.fromkeys(case for one in group for case in one.contender.cases))


def _alternate(
    servers: Servers, group: list[Pairing], repeats: int, tick: Callable[[], object]
) -> _Times:
    times: _Times = defaultdict(list)
    for case in _cases(group):
        for repeat in range(case.repeats(repeats)):
            live = [one for one in group if all(spec in servers.running for spec in one.engines)]
            turns = list(dict.fromkeys(turn for one in live for turn in _turns(one).values()))
            first = repeat % max(1, len(turns))
            for spec, with_adapters in turns[first:] + turns[:first]:
                if spec in servers.running:
                    with servers.watching(spec):
                        taken = servers.running[spec].call(
                            "measure", case, with_adapters, repeat + 1
                        )
                        times[(spec, with_adapters), case].append(taken)
        tick()
    return times


def _row(measured: dict[str, _Measured], case: Case, bandwidth: float) -> EngineRow:
    ours, ratios, serving = measured["moelora"], {}, {}
    for one in reversed(measured.values()):
        for name, turn in _turns(one.pairing).items():
            ratios[name] = one.of(one.pairing.base, case) / one.of(turn[0], case, turn[1])
            serving[name] = one.serving(turn, case)
    # Each engine alternates with the base that has moelora's graphs. The default may be faster.
    lead = max(1.0, float(np.median(ratios.get(DEFAULT_BASE, 1))))
    base_ms = float(np.median(ours.of(ours.pairing.base, case))) / lead
    shares = {name: float(np.median(some)) / lead for name, some in ratios.items()}
    if case.figure == "step":
        read_ms = ours.pairing.contender.bytes_read(case) / bandwidth / 1e3
        shares["limit"] = base_ms / (base_ms + read_ms)
    return EngineRow(
        case.name,
        round(base_ms, 3),
        {name: round(share, 4) for name, share in shares.items()},
        spread={n: [round(float(f(r)) / lead, 4) for f in (min, max)] for n, r in ratios.items()},
        serving=serving,
    )


def _summary(measured: dict[str, _Measured], servers: Servers, bandwidth: float) -> EngineRun:
    """`measured` is by the kind of engine, and has moelora's."""
    ours = measured["moelora"]
    spec, engines = (
        ours.pairing.contender,
        grouping.engines_of(m.pairing for m in measured.values()),
    )
    lowest, *_, highest = sorted(adapter.rank for adapter in spec.adapters)
    return EngineRun(
        *(spec.model.name, spec.model.layers, highest, SLOTS),
        repeats=min(len(ours.of(spec, case)) for case in spec.cases),
        rows=[_row(measured, case, bandwidth) for case in spec.cases],
        facts={engine.kind: servers.facts[engine] for engine in engines},
        loads=[row for engine in engines for row in servers.loads.get(engine, [])],
        setting=DESCRIPTIONS[ours.pairing.scenario],
        lowest_rank=lowest if lowest < highest else None,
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
    """Adds to `results`, and calls `save` after each group."""
    measured: dict[str, dict[str, _Measured]] = defaultdict(dict)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="moelora-bench-")))
        servers = stack.enter_context(contextlib.closing(Servers(scratch)))
        for spec in grouping.engines_of(pairings):
            servers.spawn(spec)
        if bases := [one.base for one in pairings if one.base.model.base in SHAREABLE]:
            servers.share(bases[0].model)
        planned = grouping.plan(pairings, servers.shared, free_bytes)
        total = sum(1 + len(_cases(group)) for group in planned)
        progress = stack.enter_context(tqdm(total=total, desc="engine", disable=None))
        for group in planned:
            servers.bring_up(grouping.engines_of(group), _engines_with_timed_loads(pairings))
            progress.update()
            times = _alternate(servers, group, repeats, progress.update)
            for one in group:
                if stopped := [spec.kind for spec in one.engines if spec not in servers.running]:
                    results.failures.append(
                        f"scenario {one.scenario} lacks {one.contender.kind}'s figures: its "
                        f"{stopped[0]} engine stopped. If that ran out of memory, lower --layers"
                    )
                else:
                    measured[one.scenario][one.contender.kind] = _Measured(one, times)
            for scenario, by_kind in measured.items():
                if "moelora" in by_kind:
                    results.set_engine_run(scenario, _summary(by_kind, servers, bandwidth))
            save()
