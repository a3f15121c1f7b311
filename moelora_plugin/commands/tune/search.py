"""Hill-climb the settings of one layer, a step at a time, so that it can stop and go on."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from moelora_kernels.launch.tiles import FusedPlan, GemvPlan, Plan, StagedPlan
from moelora_plugin.tuning import plan_rule
from moelora_plugin.tuning.query import PlanQuery
from moelora_plugin.tuning.space import HostTile, is_allowed, neighbours
from moelora_plugin.tuning.store import Entry

_MIN_GAIN = 0.01  # a smaller one is noise, and each further plan is more to compile at start
_WORTH_TUNING = 1.25  # a path that starts slower than this, against the rule's, is left alone
_MOST_GEMV_PAIRS = 128
_KINDS = ("host", "staged", "fused", "gemv")
_AHEAD = 8  # settings of each kind that are compiled at once; more would eat a short budget

# With no plan, the base model alone. With no tile, none of the host's GEMMs runs.
Trial = tuple[HostTile | None, Plan | None]


class UnusableError(Exception):
    """The card cannot run a setting, mostly for want of shared memory."""


class Rig(Protocol):
    def host_tile(self, tokens: int) -> HostTile | None:
        """The host's own choice, if a plan can use its GEMMs."""

    def prepare(self, tokens: int, trials: Sequence[Trial]) -> None:
        """Compile side by side what may be timed next."""

    def microseconds(self, tokens: int, trials: Sequence[Trial]) -> list[float]:
        """Timed in turns. Raises UnusableError."""

    def is_right(self, tokens: int, trial: Trial) -> bool: ...


@dataclass
class Progress:
    """The best settings so far for one batch size. A path that is out of the race is None."""

    host: HostTile | None
    staged: StagedPlan | None
    fused: FusedPlan | None
    gemv: GemvPlan | None = None
    tried: set[str] = field(default_factory=set)

    @property
    def plans(self) -> list[Plan]:
        return [plan for plan in (self.staged, self.fused, self.gemv) if plan]


def _mark(setting: Any, best: Any) -> str:
    """A plan's kernels hardly affect each other, so a tile is tried once for each row count."""
    if isinstance(setting, HostTile):
        named: object = setting
    else:
        changed = {name: part for name, part in vars(setting).items() if part != vars(best)[name]}
        named = type(setting).__name__, getattr(setting, "rows", 0), changed
    return hashlib.sha256(repr(named).encode()).hexdigest()[:10]


class Search:
    def __init__(
        self, rig: Rig, query: PlanQuery, progress: dict[int, Progress], save: Callable[[], None]
    ) -> None:
        self._rig, self._query, self._progress, self._save = rig, query, progress, save
        self._prepared: set[tuple[int, object]] = set()
        self.wrong: list[tuple[int, object]] = []  # settings that won, with a wrong result

    def _rule(self, tokens: int) -> Plan:
        has_stages = self._rig.host_tile(tokens) is not None
        rule: Callable[..., Plan] = (
            plan_rule.moelora_kernel_plan if has_stages else plan_rule.whole_layer_plan
        )
        return rule(replace(self._query, tokens=tokens))

    def _begin(self, tokens: int) -> None:
        query, rule = replace(self._query, tokens=tokens), self._rule(tokens)
        host = self._rig.host_tile(tokens)
        others: list[Plan] = [plan_rule.staged_plan(query)] if host else []
        others += [plan_rule.fused_plan(query)]
        others += [plan_rule.gemv_plan(query)] * (query.pairs <= _MOST_GEMV_PAIRS)
        others = [one for one in others if type(one) is not type(rule) and is_allowed(one, query)]
        self._prepare(tokens, [one for one in (host, rule, *others) if one])
        near = [o for o in others if self._beats(tokens, (host, o), (host, rule), _WORTH_TUNING)]
        paths: dict[type, Any] = {type(plan): plan for plan in (rule, *near)}
        staged, fused, gemv = map(paths.get, (StagedPlan, FusedPlan, GemvPlan))
        self._progress[tokens] = Progress(host, staged, fused, gemv)

    def _beats(self, tokens: int, new: Trial, old: Trial, ratio: float) -> bool:
        try:
            # Twice, since one lucky timing among hundreds is to be expected.
            for _ in range(2):
                new_time, old_time = self._rig.microseconds(tokens, [new, old])
                if new_time >= ratio * old_time:
                    return False
            if self._rig.is_right(tokens, new):
                return True
        except UnusableError:
            return False
        self.wrong.append((tokens, new[1] or new[0]))
        return False

    def _untried(self, state: Progress, kind: str) -> list[Any]:
        best = getattr(state, kind)
        return [
            setting
            for setting in (neighbours(best) if best else ())
            if (kind == "host" or is_allowed(setting, self._query))
            and _mark(setting, best) not in state.tried
        ]

    def _trial(self, tokens: int, setting: Any) -> Trial:
        """Plans are timed on the host's own tile: only a variable makes it serve the tuned one."""
        if isinstance(setting, HostTile):
            return setting, None
        return self._rig.host_tile(tokens), setting

    def _prepare(self, tokens: int, settings: list[Any]) -> None:
        new = [setting for setting in settings if (tokens, setting) not in self._prepared]
        self._prepared.update((tokens, setting) for setting in new)
        self._rig.prepare(tokens, [self._trial(tokens, setting) for setting in new])

    def step(self, tokens: int) -> bool:
        """Try one more setting of each kind. False if none is left."""
        if tokens not in self._progress:
            self._begin(tokens)
            self._save()
            return True
        state = self._progress[tokens]
        untried = {kind: self._untried(state, kind) for kind in _KINDS}
        if any((tokens, some[0]) not in self._prepared for some in untried.values() if some):
            self._prepare(tokens, [one for some in untried.values() for one in some[:_AHEAD]])
        for kind, settings in untried.items():
            for setting in settings[:1]:
                best = getattr(state, kind)
                state.tried |= {_mark(setting, best), _mark(best, setting)}  # and the way back
                self._save()  # first, so that a setting which kills the process is not met again
                new, old = (self._trial(tokens, one) for one in (setting, best))
                if self._beats(tokens, new, old, 1 - _MIN_GAIN):
                    setattr(state, kind, setting)
                    self._save()
        return any(untried.values())

    def result(self, tokens: int) -> Entry:
        """The fastest of the paths and the rule, timed afresh."""
        state, rule = self._progress[tokens], self._rule(tokens)
        plans = list(dict.fromkeys((rule, *state.plans)))
        times = self._rig.microseconds(tokens, [self._trial(tokens, plan) for plan in plans])
        for time, plan in sorted(zip(times, plans, strict=True), key=lambda pair: pair[0]):
            if time < (1 - _MIN_GAIN) * times[0]:
                if self._rig.is_right(tokens, self._trial(tokens, plan)):
                    return Entry.of(plan, time, times[0])
                self.wrong.append((tokens, plan))
        if not self._rig.is_right(tokens, self._trial(tokens, rule)):
            self.wrong.append((tokens, rule))
        return Entry.of(rule, times[0], times[0])
