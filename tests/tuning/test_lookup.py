"""Plans come from the user's file, and else from the rule."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from moelora_kernels.moe.layer import LayerShape
from moelora_plugin import settings
from moelora_plugin.commands.bench.presets import PRESETS
from moelora_plugin.commands.bench.weights import workload
from moelora_plugin.tuning import lookup, plans, store
from moelora_plugin.tuning.plan_rule import fused_plan
from moelora_plugin.tuning.plan_rule import moelora_kernel_plan as rule
from moelora_plugin.tuning.plans import PlanTable
from moelora_plugin.tuning.query import H100, Card, PlanQuery

CPU, SHAPE = torch.device("cpu"), LayerShape(16, 2, 512, 512, torch.bfloat16)
QUERY = PlanQuery(SHAPE, 1, 16, Card.of(CPU))
TUNED = replace(fused_plan(QUERY), sort_block=512)
# What format 1 looks like. Files such as this one must keep loading.
FORMAT_1 = """{"format": 1, "versions": {"triton": "3.8.0"}, "plans": {"2": {
    "microseconds": 40.5, "rule_microseconds": 44.0, "staged": {
    "shrink": {"ranks": 4, "columns": 256, "warps": 2},
    "activate": {"ranks": 16, "columns": 64, "warps": 1},
    "total": {"ranks": 16, "columns": 32, "warps": 2}}}}}"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("MOELORA_CONFIG_DIR", str(tmp_path))
    path = tmp_path / store.relative_path(QUERY)
    path.parent.mkdir()
    store.write(path, {4: store.Entry.of(TUNED, 1, 2)}, {})
    return path


@pytest.fixture
def warnings(mocker):
    return mocker.spy(plans.logger, "warning")


def table(shape=SHAPE, rank=16):
    return PlanTable(shape, rank, 8, CPU)


def test_a_tuned_plan_serves_only_its_batch_sizes(file):
    assert [table()[tokens] == TUNED for tokens in (2, 3, 4, 5)] == [False, True, True, False]


def test_a_file_serves_only_its_own_shape_dtype_and_rank(file):
    others = [
        table(rank=8),
        table(replace(SHAPE, width=256)),
        table(replace(SHAPE, dtype=torch.half)),
    ]
    assert table()[4] == TUNED
    assert all(other[4] != TUNED for other in others)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1(file, encoding):
    file.write_text(FORMAT_1, encoding)
    assert (table()[2].shrink.ranks, table()[2].total.columns) == (4, 32)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("}}}}}", ""),
        (FORMAT_1, "[]"),
        ('"format": 1', '"format": 2'),
        ('"plans"', '"plan"'),
        ('"2":', '"3":'),
        ('"staged"', '"other"'),
        ('"ranks": 4', '"ranks": 0'),
        ('"columns": 256', '"columns": 250'),
        ('"warps": 1', '"warps": "1"'),
    ],
    ids=lambda text: text[:16],
)
def test_a_damaged_file_gives_one_warning_and_the_fallback(file, warnings, old, new):
    file.write_text(FORMAT_1.replace(old, new))
    assert table()[2] == rule(replace(QUERY, tokens=2))
    assert warnings.call_count == 1
    assert str(file) in warnings.call_args.args


def test_tma_is_not_taken_from_a_file_on_a_card_without_it(file):
    with pytest.raises(store.DamagedFileError):
        store.read(file, replace(QUERY, card=replace(QUERY.card, has_tma=False)))


def test_a_plan_that_does_not_build_gives_way_to_the_rule(file, warnings):
    def build(plan):
        if plan in unbuildable:
            raise RuntimeError("out of shared memory")
        built.append(plan)

    plans, built, unbuildable = table(), [], [TUNED]
    plans.compile(build)
    assert plans[4] == rule(replace(QUERY, tokens=4))
    assert set(built) == set(plans.distinct())
    assert warnings.call_count == 1
    unbuildable.append(rule(QUERY))
    with pytest.raises(RuntimeError, match="shared memory"):
        plans.compile(build)


def test_the_default_folder_is_in_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("MOELORA_CONFIG_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert settings.config_folder() == tmp_path / "moelora"


@pytest.mark.parametrize("preset", sorted(set(PRESETS) - {"qwen3.5-35b-a3b"}))
def test_the_configs_of_an_earlier_release_open_whole(monkeypatch, preset):
    monkeypatch.setenv(
        "MOELORA_CONFIG_DIR", str(Path(__file__).parents[1] / "stored" / "tuned-0.2")
    )
    card = replace(H100, name="NVIDIA H100 80GB HBM3")
    query = PlanQuery(workload.layer_shape(PRESETS[preset], torch.bfloat16), 1, 16, card)
    assert all(lookup.moelora_kernel_plan(replace(query, tokens=2**n)) for n in range(14))
