"""Plans come from the user's file, then a shipped one, then the rule."""

from dataclasses import replace

import pytest
import torch

from moelora_kernels.launch.tiles import GemvPlan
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
USERS, SHIPPED = fused_plan(QUERY), replace(fused_plan(QUERY), sort_block=512)
# What format 1 looks like. Files such as this one must keep loading.
FORMAT_1 = """{"format": 1, "versions": {"triton": "3.8.0"}, "plans": {"2": {
    "microseconds": 40.5, "rule_microseconds": 44.0, "staged": {
    "shrink": {"ranks": 4, "columns": 256, "warps": 2},
    "activate": {"ranks": 16, "columns": 64, "warps": 1},
    "total": {"ranks": 16, "columns": 32, "warps": 2}}}}}"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    """(the user's, the shipped)"""
    monkeypatch.setenv("MOELORA_CONFIG_DIR", str(tmp_path / "user"))
    monkeypatch.setattr(lookup, "SHIPPED", tmp_path / "shipped")
    paths = [tmp_path / folder / store.relative_path(QUERY) for folder in ("user", "shipped")]
    for path in paths:
        path.parent.mkdir(parents=True)
    store.write(paths[1], dict.fromkeys((2, 4), store.Entry.of(SHIPPED, 1, 2)), {})
    return paths


@pytest.fixture
def warnings(mocker):
    return mocker.spy(plans.logger, "warning")


def table(shape=SHAPE, rank=16):
    return PlanTable(shape, rank, 8, CPU)


def test_the_order_holds_for_each_batch_size(files):
    store.write(files[0], {2: store.Entry.of(USERS, 1, 2)}, {})
    assert [table()[tokens] for tokens in (1, 2, 3, 4)] == [rule(QUERY), USERS, SHIPPED, SHIPPED]


def test_a_file_serves_only_its_own_shape_dtype_and_rank(files):
    others = [
        table(rank=8),
        table(replace(SHAPE, width=256)),
        table(replace(SHAPE, dtype=torch.half)),
    ]
    assert all(isinstance(other[2], GemvPlan) for other in others)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1(files, encoding):
    files[0].write_text(FORMAT_1, encoding)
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
def test_a_damaged_file_gives_one_warning_and_the_fallback(files, warnings, old, new):
    files[0].write_text(FORMAT_1.replace(old, new))
    assert table()[2] == SHIPPED
    assert warnings.call_count == 1
    assert str(files[0]) in warnings.call_args.args


def test_tma_is_not_taken_from_a_file_on_a_card_without_it(files):
    with pytest.raises(store.DamagedFileError):
        store.read(files[1], replace(QUERY, card=replace(QUERY.card, has_tma=False)))


def test_a_plan_that_does_not_build_gives_way_to_the_rule(files, warnings):
    def build(plan):
        if plan in unbuildable:
            raise RuntimeError("out of shared memory")
        built.append(plan)

    plans, built, unbuildable = table(), [], [SHIPPED]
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
def test_the_rule_is_close_to_each_shipped_config(monkeypatch, tmp_path, preset):
    monkeypatch.setenv("MOELORA_CONFIG_DIR", str(tmp_path))
    card = replace(H100, name="NVIDIA H100 80GB HBM3")
    query = PlanQuery(workload.layer_shape(PRESETS[preset], torch.bfloat16), 1, 16, card)
    entries = store.read(lookup.SHIPPED / store.relative_path(query), query)
    for tokens in {2**n for n in range(14)} - entries.keys():
        plan = rule(replace(query, tokens=tokens))
        assert isinstance(plan, GemvPlan) or plan.down.persistent
    for tokens, entry in entries.items():
        assert lookup.moelora_kernel_plan(replace(query, tokens=tokens)) == entry.plan
        assert entry.rule_microseconds < 1.15 * entry.microseconds
