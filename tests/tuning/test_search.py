"""The search, on a rig whose times follow a formula, since real ones cannot be repeated."""

import json
import math
from dataclasses import replace

import pytest
import torch

from moelora_kernels.launch.tiles import GemvPlan, StagedPlan
from moelora_kernels.moe.layer import LayerShape
from moelora_plugin.commands.tune import session
from moelora_plugin.commands.tune.search import UnusableError
from moelora_plugin.tuning import store
from moelora_plugin.tuning.plan_rule import moelora_kernel_plan as rule
from moelora_plugin.tuning.query import Card, PlanQuery
from moelora_plugin.tuning.space import HostTile

QUERY = PlanQuery(LayerShape(16, 2, 512, 512, torch.bfloat16), 64, 16, Card.of(torch.device("cpu")))
SIZES, VERSIONS = (1, 32, 64), {"triton": "1"}


class Rig:
    """Deep host tiles and wide plan tiles are best. GEMV is near at 1 token, and fused at 64."""

    def __init__(self, is_wrong=lambda plan: False, stop_after=math.inf):
        self.is_wrong, self.stop_after, self.timed = is_wrong, stop_after, []
        self.prepared = []

    def host_tile(self, tokens):
        return HostTile(16, 64, 32, 1, 4, 3)

    def _time(self, tokens, host, plan):
        if host.depth > 128:
            raise UnusableError
        if plan is None:
            return 100 + 1000 / host.depth
        if isinstance(plan, StagedPlan):
            return 100 + tokens / 2 + 1000 / plan.total.columns
        if isinstance(plan, GemvPlan):
            return 70 + 50 * tokens + 100 / plan.down.rows
        return 122 + 500 / plan.down.columns

    def prepare(self, tokens, trials):
        self.prepared += [(tokens, trial) for trial in trials]

    def microseconds(self, tokens, trials):
        if len(self.timed) >= self.stop_after:
            raise KeyboardInterrupt
        self.timed.append((tokens, trials[0]))
        return [self._time(tokens, *trial) for trial in trials]

    def is_right(self, tokens, trial):
        return not self.is_wrong(trial[1])

    def write_host_tiles(self, folder, tiles):
        self.host_tiles = tiles


def tune(rig, folder, sizes=SIZES, seconds=60, versions=VERSIONS):
    return session.tune(rig, QUERY, sizes, seconds, folder, versions)


def test_it_climbs_and_moves_the_crossover(tmp_path):
    rig = Rig()
    outcome = tune(rig, tmp_path)
    assert outcome.is_finished and not outcome.wrong
    assert store.read(outcome.path, QUERY) == outcome.entries
    assert not isinstance(rule(replace(QUERY, tokens=32)), StagedPlan)
    assert outcome.entries[32].staged.total.columns == 512
    assert outcome.entries[64].fused.down.columns == 256
    assert all(entry.microseconds < entry.rule_microseconds for entry in outcome.entries.values())
    assert {tile.depth for tile in rig.host_tiles.values()} == {128}
    assert set(rig.timed) <= set(rig.prepared)


def test_a_fast_wrong_setting_is_reported_and_never_chosen(tmp_path):
    rig = Rig(is_wrong=lambda plan: isinstance(plan, StagedPlan) and plan.total.columns == 128)
    outcome = tune(rig, tmp_path, [1])
    assert outcome.entries[1].staged.total.columns == 64
    assert "columns=128" in outcome.wrong[0]


def test_an_interrupted_run_goes_on_where_it_stopped(tmp_path):
    whole = Rig()
    expected = tune(whole, tmp_path / "whole").entries
    first, second = Rig(stop_after=len(whole.timed) // 2), Rig()
    with pytest.raises(KeyboardInterrupt):
        tune(first, tmp_path)
    assert tune(second, tmp_path).entries == expected
    assert len(second.timed) < 0.6 * len(whole.timed)
    assert not list(tmp_path.rglob("*.partial"))

    after_an_upgrade = Rig()
    tune(after_an_upgrade, tmp_path, versions={"triton": "2"})
    assert len(after_an_upgrade.timed) == len(whole.timed)


def test_the_budget_ends_it_with_a_usable_file(tmp_path):
    outcome = tune(Rig(), tmp_path, seconds=1e-9)
    assert not outcome.is_finished
    assert list(store.read(outcome.path, QUERY)) == [1]


def test_other_sizes_in_the_file_are_kept(tmp_path):
    first = tune(Rig(), tmp_path, [1])
    assert store.read(tune(Rig(), tmp_path, [64]).path, QUERY)[1] == first.entries[1]


@pytest.mark.parametrize("suffix", [".json", ".progress"])
@pytest.mark.parametrize(
    "damage", [lambda s: s[:-9], lambda s: s.replace('"warps": 2', '"warps": 3')]
)
def test_damaged_files_are_replaced_with_a_warning(tmp_path, capsys, suffix, damage):
    first = tune(Rig(), tmp_path)
    path = first.path.with_suffix(suffix)
    path.write_text(damage(path.read_text()))
    assert tune(Rig(), tmp_path).entries == first.entries
    assert path.name in capsys.readouterr().err
    assert json.loads(path.read_text())["format"] == 1
