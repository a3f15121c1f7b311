"""The committed result of the sweep, and the rule that judges a target."""

from unittest.mock import Mock

import pytest
import torch
from catalogue import recipes, without_a_row
from host_families import candidates
from judging import VOCABULARY, batch, judge, mixed
from packaging.version import Version

from moelora_plugin import compat
from moelora_plugin.commands import engine_rules
from moelora_plugin.compat import sweep_result

RESULT = sweep_result.load()


def test_each_family_of_the_installed_vllm_has_a_row():
    installed = Version(compat.installed_version("vllm"))
    if installed < max(Version(family.runs["cpu"].release) for family in RESULT.values()):
        pytest.skip("the sweep is of a later release")
    in_rows = {name for family in RESULT.values() for name in family.architectures}
    assert candidates() == in_rows | without_a_row(), "edit families.yaml, and run the sweep"


@pytest.mark.parametrize("host", sweep_result.FILES)
def test_the_rows_are_those_of_the_recipes(host):
    expected = {
        key: (one.name, [one.architecture, *one.also], one.method)
        for key, one in recipes("cpu", host).items()
    }
    result = sweep_result.load(host)
    rows = {k: (one.name, one.architectures, one.runs["cpu"].method) for k, one in result.items()}
    assert rows == expected


@pytest.mark.parametrize("host", sweep_result.FILES)
def test_each_target_is_right_or_refused_with_a_cause(host):
    result = sweep_result.load(host)
    runs = {(key, device): run for key in result for device, run in result[key].runs.items()}
    assert [where for where, run in runs.items() if not run.passed] == []
    for run in runs.values():
        assert all(run.targets[name].cause for name in run.named("refused"))
        assert run.method == "whole" or run.targets or run.note


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_the_judge_tells_right_from_dropped_leaked_and_idle(device):
    torch.manual_seed(0)
    base = [torch.randn(len(one.tokens), VOCABULARY) for one in batch(device)]
    merged = [table + torch.randn_like(table) / 2 for table in base]
    expected = mixed(merged, base, device)
    n = len(batch(device)[0].forced) - 1
    decoding_dropped = [torch.cat([e[:-n], b[-n:]]) for e, b in zip(expected, base, strict=True)]

    def outcome(served, expected=expected, peft=None):
        return judge(served, expected, base, peft, device).outcome

    assert outcome(expected) == "right"
    assert outcome(base) == outcome(merged) == outcome(decoding_dropped) == "wrong"
    assert outcome(expected, peft=base) == "wrong"
    assert outcome([table * torch.nan for table in expected]) == "wrong"
    assert outcome(base, expected=base) == "no effect"


@pytest.mark.parametrize(("family", "doubts"), [("hy_v3", 0), ("nomic_bert", 1), ("gpt2", 1)])
def test_inspect_vouches_only_for_families_that_ran(family, doubts):
    adapter = Mock(linears={}, copies={}, heads={})
    assert len(engine_rules.doubts(adapter, Mock(family=family, config=None))) == doubts
