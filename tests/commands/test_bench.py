"""`moelora bench` without a GPU: saved results, and the mistakes that it must explain."""

import io
import json
import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from moelora_plugin.cli import main
from moelora_plugin.commands.bench import layer
from moelora_plugin.commands.bench.engine import grouping, scenarios
from moelora_plugin.commands.bench.engine.cases import Case
from moelora_plugin.commands.bench.results import (
    EngineFacts,
    EngineRow,
    EngineRun,
    LayerRow,
    LoadRow,
    Results,
)
from moelora_plugin.commands.bench.weights import checkpoint, random_model

ROW = LayerRow("qwen3-30b-a3b", 16, "uniform", 8, 1, 40.0, 80.0, 50.0, 1.0, 0.005)
SLOWER_ROW = replace(ROW, tokens=64, moelora_us=100.0)
SHARES = {"stock": 0.83, "moelora": 0.95, "moelora, no adapter": 0.995, "limit": 0.99}
DELETED = object()


def engine_run(ours=0.3, stock=0.3):
    effects = {"base": 0.0, "moelora": ours, "stock": stock}
    facts = {name: EngineFacts(3 * 2**29, effect) for name, effect in effects.items()}
    rows = [EngineRow("decode, batch 1", 2.35, SHARES)]
    loads = [LoadRow("moelora", 1200, 2**30, 0.25, 9 * 2**27), LoadRow("stock", 1200, 2**30, 2, 0)]
    return EngineRun("qwen3-30b-a3b", 24, 16, 8, 5, rows, facts, loads)


BOTH = Results("Some card", {"vllm": "0.35.0"}, [ROW, SLOWER_ROW], engine_run())
FP8_RUN = EngineRun(
    *("qwen3-30b-a3b", 24, 16, 8, 5),
    [EngineRow("prefill", 50.0, {"moelora": 0.8, "limit": 0.96}, {"moelora": 12.5, "limit": 2.0})],
    {"moelora": EngineFacts(2**30, 0.3, 0.98)},
    [],
    "on an FP8 base",
)
WITH_OPTIONS = replace(
    BOTH, layer=[replace(ROW, slots=64, max_rank=64, base="fp8")], scenarios={"fp8": FP8_RUN}
)
PEER_ROW = replace(
    ROW, peer="lora_triton", plans_us={"decode": 80.0, "prefill": 95.0}, adapter_effect=0.9
)
WITH_PEER = Results("Some card", {"sglang": "1.0.1"}, [PEER_ROW])
each_level = pytest.mark.parametrize(
    "results",
    [BOTH, replace(BOTH, engine=None), replace(BOTH, layer=[]), WITH_OPTIONS, WITH_PEER],
    ids=["both", "layer", "engine", "options", "peer"],
)


def fp8_run_with(**changes):
    facts = {"moelora": replace(FP8_RUN.facts["moelora"], **changes)}
    return {"scenarios": {"fp8": replace(FP8_RUN, facts=facts)}}


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, on `saved` if given: (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, saved=None):
        if saved is not None:
            (tmp_path / "saved.json").write_text(saved)
            arguments = (*arguments, "--load", "saved.json")
        return main(["bench", *arguments]), *capsys.readouterr()

    return run


def assert_one_sentence(outcome, *parts):
    status, out, err = outcome
    assert (status, out) == (2, "")
    (sentence,) = err.splitlines()
    assert all(part in sentence for part in parts), sentence


@each_level
def test_json_round_trip(bench, tmp_path, results):
    status, out, _ = bench("--json", "--output", "copy.json", saved=results.to_json())
    assert status == 0
    assert json.loads(out) == json.loads(results.to_json())
    assert Results.load(tmp_path / "copy.json") == results
    assert sorted(os.listdir()) == ["copy.json", "saved.json"]


ROOT = Path(__file__).parents[2]
PUBLISHED = sorted(ROOT.glob("docs/results/*.json"))
STORED = sorted(ROOT.glob("tests/stored/*.json"))


@pytest.mark.parametrize("path", [*PUBLISHED, *STORED], ids=lambda path: path.stem)
def test_the_published_results_open_whole(bench, path):
    text = path.read_text()
    status, out, _ = bench("--json", saved=text)
    assert (status, json.loads(out)) == (0, json.loads(text))


def test_tables(bench):
    status, out, err = bench(saved=BOTH.to_json())
    assert (status, err) == (0, "")
    assert {
        "Some card, vllm 0.35.0",
        "1 40.0 +40.0 +10.0 1.0 50% 80% 98%",
        "moelora is faster than stock in 1 of 2 layer cases.",
        "decode, batch 1 2.35 83.0% 95.0% 99.0% 99.5%",
        "moelora 1.50 0.300 unknown",
        "moelora 1,200 1024 0.250 1.12",
        "stock 1,200 1024 2.000 unknown",
    } <= {" ".join(line.split()) for line in out.splitlines()}


def test_tables_of_a_scenario_without_stock(bench):
    status, out, err = bench(saved=WITH_OPTIONS.to_json())
    assert (status, err) == (0, "")
    assert {
        "Engine, scenario fp8: qwen3-30b-a3b, 24 layers, 8 adapters of rank 16 on an FP8 base",
        "share of base speed base ms moelora limit moelora adds bytes need",
        "prefill 50.00 80.0% 96.0% 12.50 2.00",
        "moelora 1.00 0.300 98%",
    } <= {" ".join(line.split()) for line in out.splitlines()}
    assert "adapters: 8, slots: 64, max rank: 64, base: fp8" in out


def test_the_table_names_the_peer_and_shows_each_of_its_plans(bench):
    status, out, err = bench(saved=WITH_PEER.to_json())
    assert (status, err) == (0, "")
    assert "stock: SGLang's lora_triton" in out and "stock's prefill plan adds" in out
    assert "1 40.0 +40.0 +10.0 1.0 50% 80% 98% +40.0 +55.0" in " ".join(out.split())


@pytest.mark.parametrize(("prefill", "error"), [(2.0, 0.0), (4.0, 0.5), (math.nan, math.nan)])
def test_every_plan_of_the_peer_is_compared(prefill, error):
    values = {"base": 0.5, "decode": 2.0, "prefill": prefill, "moelora": 2.0}
    layers = {name: partial(torch.full, (3,), value) for name, value in values.items()}
    found = layer.compare(SimpleNamespace(layers=layers), ())
    assert found == pytest.approx((error, 0.75), nan_ok=True)


def test_a_name_outside_the_locale_is_escaped(bench, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", terminal)
    assert bench(saved=replace(BOTH, card="Card\N{REGISTERED SIGN}").to_json())[0] == 0
    assert terminal.buffer.getvalue().startswith(rb"Card\xae")


@each_level
def test_the_chart_has_a_part_for_each_level(bench, tmp_path, results):
    assert bench("--chart", "chart.svg", saved=results.to_json())[0] == 0
    drawing = (tmp_path / "chart.svg").read_text()
    assert ("One MoE layer" in drawing) == bool(results.layer)
    assert drawing.count("Whole engine") == len(results.engine_runs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer": [ROW, replace(ROW, error=0.03)]}, "differs from stock's"),
        ({"layer": [replace(ROW, error=math.nan)]}, "differs from stock's"),
        ({"layer": [replace(PEER_ROW, adapter_effect=0.01)]}, "adapters hardly move"),
        ({"engine": engine_run(ours=0.0)}, "moves logprobs by 0.0"),
        ({"engine": engine_run(ours=math.nan)}, "moves logprobs by nan"),
        ({"engine": engine_run(ours=0.0, stock=0.0)}, "by 0.0 under stock"),
        (fp8_run_with(adapter_effect=0.0), "in scenario fp8, an adapter moves logprobs by 0.0"),
        (fp8_run_with(experts_met=0.0625), "meets only 6% of the moelora engine's experts"),
        ({"failures": ["an engine stopped"]}, "an engine stopped"),
    ],
)
def test_a_wrong_result_is_shown_and_exits_with_1(bench, change, message):
    status, out, err = bench(saved=replace(BOTH, **change).to_json())
    assert status == 1
    assert "Some card" in out
    assert message in err


@pytest.mark.parametrize(
    ("place", "value", "named"),
    [
        (["format"], 2, "Upgrade moelora"),
        (["card"], None, "card"),
        (["versions"], [], "versions"),
        (["layer"], DELETED, "layer"),
        (["layer", 1, "base_us"], "40,0", "layer[1].base_us"),
        (["layer", 0, "stock_us"], 0, "layer[0].stock_us"),
        (["layer", 0, "moelora_us"], math.inf, "layer[0].moelora_us"),
        (["layer", 0, "adapter_read_us"], -40, "layer[0].adapter_read_us"),
        (["layer", 0, "tokens"], 0, "layer[0].tokens"),
        (["layer", 0, "error"], DELETED, "error"),
        (["engine", "rows"], [], "engine.rows"),
        (["engine", "rows", 0, "shares", "moelora"], DELETED, "moelora"),
        (["engine", "facts", "stock"], DELETED, "stock"),
    ],
)
def test_a_damaged_field_is_named(bench, place, value, named):
    owner = saved = json.loads(BOTH.to_json())
    for step in place[:-1]:
        owner = owner[step]
    if value is DELETED:
        del owner[place[-1]]
    else:
        owner[place[-1]] = value
    assert_one_sentence(bench(saved=json.dumps(saved)), "saved.json", named)


@pytest.mark.parametrize(
    "text", ["", "[]", "null", BOTH.to_json()[:200]], ids=["empty", "list", "null", "cut off"]
)
def test_a_file_that_is_no_result(bench, text):
    assert_one_sentence(bench(saved=text), "saved.json", "moelora bench --output")


def test_a_missing_file(bench):
    assert_one_sentence(bench("--load", "absent.json"), "absent.json", "No such file")


def test_measuring_needs_a_gpu(bench, monkeypatch):
    monkeypatch.delenv("MOELORA_CPU", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert_one_sentence(bench("layer"), "needs an NVIDIA GPU", "--load")


@pytest.mark.parametrize(
    ("option", "name", "message"),
    [
        ("--output", "absent/results.json", "Cannot write"),
        ("--output", ".", "Cannot write"),
        ("--output", "pipe", "Cannot write"),
        ("--output", "long" * 80, "Cannot write"),
        ("--chart", "absent/chart.png", "Cannot write"),
        ("--chart", "chart.bmp", ".png, .svg, .pdf"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_destination_is_refused_before_measuring(bench, mocker, option, name, message):
    os.mkfifo("pipe")
    measure = mocker.patch("moelora_plugin.commands.bench.command._measure", return_value=BOTH)
    assert_one_sentence(bench(option, name), message)
    measure.assert_not_called()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("layer --slots 4", "Give each adapter a slot"),
        ("layer --rank 64 --max-rank 16", "--max-rank is below --rank"),
        ("engine --base fp8", "Use --scenario"),
        ("engine --no-stock fp8", "names fp8, which is not run"),
        ("engine --scenario tuned-base", "Give --tuned-folder"),
        ("engine --scenario tuned-all --tuned-folder absent", "Give --tuned-folder"),
        ("engine --tuned-folder .", "No scenario reads"),
        ("engine --host sglang --scenario gpt-oss", "only for vLLM"),
        ("layer --host sglang --base fp8", "Leave out --base"),
        ("layer --host sglang --preset gpt-oss-20b", "has no preset gpt-oss-20b"),
        ("layer --preset llada2-mini", "--host vllm has no preset"),
        ("layer --peer triton", "Add --host sglang"),
    ],
)
def test_choices_that_contradict_each_other(bench, arguments, message):
    assert_one_sentence(bench(*arguments.split()), message)


def standard_pairings(names, without_stock=()):
    return scenarios.pairings(names, without_stock, "qwen3-30b-a3b", None, 16, Path("tuned"))


def test_the_scenario_in_8_bits_differs_only_in_moeloras_bits():
    exact, rounded, *others = standard_pairings(["block-fp8", "block-fp8-8bit"], [])
    assert replace(exact.contender, expert_bits=8) == rounded.contender
    assert exact.base == rounded.base and others[-1].contender == others[-2].contender
    case = next(one for one in exact.contender.cases if one.requests == 128)
    assert 0.5 < rounded.contender.bytes_read(case) / exact.contender.bytes_read(case) < 0.55


def test_the_int4_scenario_draws_weights_of_the_usual_size(tmp_path):
    ours, *_ = standard_pairings(["int4"])
    checkpoint.write_model(tmp_path / "model", ours.base.model)
    config = json.loads((tmp_path / "model/config.json").read_text())["quantization_config"]
    assert config["config_groups"]["experts"]["weights"]["num_bits"] == 4
    packed, scale = torch.zeros((2, 64, 16), dtype=torch.int32), torch.zeros(2, 64, 1).bfloat16()
    drawn = random_model.RandomModel([])
    assert drawn.draw(packed, "w2_weight_packed") and drawn.draw(scale, "w2_weight_scale")
    codes = torch.cat([packed >> shift & 15 for shift in range(0, 32, 4)], 2)
    assert float(((codes - 8) * scale).std()) == pytest.approx(random_model.WEIGHT_SIZE, rel=0.05)
    assert abs(float((codes - 8).float().mean())) < 0.1  # or deep layers route all tokens alike


def test_scenarios_share_the_engines_that_they_can():
    pairings = standard_pairings(["attention", "max-rank-64", "tuned-base"], ["max-rank-64"])
    assert [
        (spec.kind, spec.max_rank, bool(spec.tuned_folder))
        for spec in grouping.engines_of(pairings)
    ] == [
        ("base", 0, False),
        ("moelora", 16, False),
        ("moelora", 64, False),
        ("base", 0, True),
        ("base, default graphs", 0, False),
        ("base, default graphs", 0, True),
        ("stock", 16, False),
    ]


@pytest.mark.parametrize(("free_gib", "sizes"), [(78.6, [3, 2]), (139, [4])])
def test_four_engines_are_too_many_for_an_h100_but_not_for_an_h200(free_gib, sizes):
    pairings = standard_pairings(["attention"])
    planned = grouping.plan(pairings, pairings[0].base.model, free_gib * 2**30)
    assert [len(grouping.engines_of(group)) for group in planned] == sizes


@pytest.mark.parametrize("can_share", [True, False])
def test_waves_hold_each_pairing_once_and_fit(can_share):
    pairings, free_bytes = standard_pairings(list(scenarios.DESCRIPTIONS)), 78 * 2**30
    shared = pairings[0].base.model if can_share else None
    planned = grouping.plan(pairings, shared, free_bytes)
    assert sorted(pairings.index(one) for group in planned for one in group) == [
        *range(len(pairings))
    ]
    assert all(
        len(group) == 1 or grouping.needed_bytes(group, shared) <= free_bytes for group in planned
    )
    # The shared weights are freed for good at the first group that does without them.
    uses_them = [any(one.contender.model == shared for one in group) for group in planned]
    assert uses_them == sorted(uses_them, reverse=True)


def test_the_memory_estimate_covers_what_engines_have_held():
    run = Results.load(ROOT / "tests/stored/engine-0.1.json").engine
    model = standard_pairings(["experts"])[0].base.model
    ours = scenarios.pairing("experts", model, 16, (Case("as then", "total", 19, 19, 1024, 1),))
    for one in (ours, ours.for_stock()):
        held = sum(run.facts[spec.kind].gpu_bytes for spec in one.engines)
        assert held < grouping.needed_bytes([one], None) < 1.1 * held
