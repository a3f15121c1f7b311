"""`moelora bench swap` without an engine: its plan, its traffic, and its saved results."""

import contextlib
import json
import os
import shutil
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from test_bench import BOTH, assert_one_sentence, bench  # noqa: F401

from moelora_plugin.adapters import cpu_memory
from moelora_plugin.commands.bench.results import Results
from moelora_plugin.commands.bench.swap import plan, resources, steps
from moelora_plugin.commands.bench.swap.gaps import longest_gap
from moelora_plugin.commands.bench.swap.results import (
    PoolCopy,
    Residency,
    Stall,
    SwapRun,
    Throughput,
    Zipf,
)
from moelora_plugin.commands.bench.swap.traffic import Traffic
from moelora_plugin.commands.bench.worker import Worker, WorkerStoppedError
from moelora_plugin.errors import SetupError

# ruff: noqa: F811
MIB, GIB = 2**20, 2**30
STANDARD = plan.standard("qwen3-30b-a3b", None, None, 5)
STOCK = Throughput(8, 9 * GIB, [100.0, 200.0, 400.0], 9.5, [0.1, 0.4])
OURS = Throughput(64, 9 * GIB, [300.0, 300.0, 800.0], 1.25, [0.1, 0.5], evictions=0)
SWAP = SwapRun(
    *("qwen3-30b-a3b", 24, 16, 64, PoolCopy(800 * MIB, 22.0, 20.0)),
    [Residency("per-expert", 512 * MIB, 8, 5 * GIB, 7 * GIB)],
    {
        "stock": Stall([2000.0, 3000.0], [7.0, 8.0], [1900.0, 2900.0], 0.3),
        "moelora": Stall([10.0, 40.0], [6.0, 5.0], [400.0, 600.0], 0.3),
    },
    Zipf(8, 64, [8, 64], 128, 384, {"stock": STOCK, "moelora": OURS}),
)


def saved(**changes):
    return Results("Some card", {}, swap=replace(SWAP, **changes)).to_json()


def zipf_of(**engines):
    return replace(SWAP.zipf, engines=engines)


def test_the_standard_sizes():
    assert round(plan.adapter_bytes(STANDARD.model, 16) / MIB) == 805  # 807 with the file's header
    assert STANDARD.pool_bytes == 7 * GIB
    assert plan.standard("qwen3-30b-a3b", 6, None, 5).pool_bytes == 7 * GIB // 4
    assert Counter(STANDARD.traffic.adapter_ranks) == {8: 16, 16: 16, 32: 16, 64: 16}


def test_traffic_is_seeded_and_follows_zipf():
    traffic = Traffic(requests=20000, prompt=1)
    assert traffic.draw(1) == traffic.draw(1)
    first, second = (Counter(one.adapter for one in traffic.draw(seed)) for seed in (1, 2))
    counts = [count for _, count in first.most_common()]
    assert len(counts) == 64
    assert [counts[0] / counts[n - 1] for n in (2, 4, 8)] == pytest.approx([2, 4, 8], rel=0.15)
    assert first.most_common(1)[0][0] != second.most_common(1)[0][0]


def test_a_gap_counts_in_the_window_in_which_it_ends():
    arrivals = [[0, 1, 2, 9, 10, 30], [0, 2, 3, 8, 10, 30]]
    assert longest_gap(arrivals, 0, 3) == 2
    assert longest_gap(arrivals, 3, 10) == 7


@pytest.mark.parametrize(
    ("memory", "disk", "card", "lacking"),
    [(64, 50, 78, "of CPU memory"), (120, 3, 78, "of disk"), (120, 50, 40, "of GPU memory")],
)
def test_a_small_machine_is_refused_before_anything_runs(monkeypatch, memory, disk, card, lacking):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (card * GIB, 80 * GIB))
    monkeypatch.setattr(cpu_memory, "available", lambda: memory * GIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=disk * GIB))
    with pytest.raises(SetupError, match=f"{lacking}.*Lower --layers"):
        steps.run(STANDARD, torch.device("cuda"), Results("CPU", {}), pytest.fail)
    resources.check(plan.standard("qwen3-30b-a3b", 6, None, 5), Path(), torch.device("cuda"))


@pytest.mark.parametrize(("limit", "is_limited"), [(str(3 * MIB), True), ("max", False)])
def test_a_container_limits_the_memory(monkeypatch, tmp_path, limit, is_limited):
    (tmp_path / "memory.max").write_text(limit)
    (tmp_path / "memory.stat").write_text(f"anon {MIB}\nshmem 0\nfile {MIB}\n")
    monkeypatch.setattr(cpu_memory, "_CGROUP_LIMITS", (tmp_path / "memory.max", tmp_path / "none"))
    assert (cpu_memory.available() == 2 * MIB) == is_limited


def test_a_failed_engine_is_noticed_and_takes_its_core_along(tmp_path):
    """A core that lived on would keep its GPU memory from the next engine."""
    (tmp_path / "forking.py").write_text(
        "import os, time\n"
        "from moelora_plugin.commands.bench.worker import serve\n"
        "class Engine:\n"
        "    def start(self):\n"
        "        return os.fork() or time.sleep(60) or os._exit(0)\n"
        "serve(Engine())\n"
    )
    path = f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"
    engine = Worker("forking", tmp_path / "log", {"PYTHONPATH": path}, has_group=True)
    core = Path(f"/proc/{engine.call('start')}/cmdline")
    with pytest.raises(WorkerStoppedError, match="absent"):
        engine.call("absent")
    assert core.read_bytes()
    engine.stop()
    deadline = time.monotonic() + 10
    with contextlib.suppress(OSError):  # it has been reaped
        while core.read_bytes():
            assert time.monotonic() < deadline


@pytest.mark.parametrize(
    "results",
    [replace(BOTH, swap=SWAP), Results("Card", {}, swap=replace(SWAP, stalls={}, zipf=zipf_of()))],
    ids=["whole", "part"],
)
def test_json_round_trip(bench, tmp_path, results):
    assert bench("--output", "copy.json", saved=results.to_json())[0] == 0
    assert Results.load(tmp_path / "copy.json") == results


def test_tables(bench):
    status, out, err = bench(saved=saved())
    assert (status, err) == (0, "")
    assert {
        "per-expert 512 8 5.00 7.00 1.250",
        "Stock reserves 27.00 GiB for 8, scaled from 8 layers.",
        "stock 3000.0 2500.0 8.0 2400 0.300",
        "moelora 40.0 25.0 6.0 500 0.300",
        "800 MiB reach the pool in 22.00 ms: 1.10 times a plain pinned copy (20.00 ms).",
        "stock 8 9.00 200 9.50 unknown 0.100 0.400",
        "moelora 64 9.00 300 1.25 0 0.100 0.500",
        "moelora has 2.00 times stock's throughput.",
    } <= {" ".join(line.split()) for line in out.splitlines()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"zipf": zipf_of(stock=STOCK, moelora=replace(OURS, adapter_effects=[0.1, 0.1]))},
            "at rank 64, an adapter moves logprobs by 0.1, but by 0.4 under stock",
        ),
        (
            {"stalls": {"moelora": replace(SWAP.stalls["moelora"], adapter_effect=0.0)}},
            "beside a load, an adapter moves logprobs by 0.0",
        ),
    ],
)
def test_an_adapter_without_its_effect_exits_with_1(bench, change, message):
    status, _, err = bench(saved=saved(**change))
    assert status == 1
    assert message in err


@pytest.mark.parametrize(
    ("place", "value"),
    [
        (["copy", "plain_ms"], 0),
        (["residency", 0, "resident"], 0),
        (["stalls", "stock", "gap_ms"], []),
        (["zipf", "engines", "stock", "tokens_per_second"], [0]),
        (["zipf", "engines", "stock", "adapter_effects"], [0.1]),
    ],
)
def test_a_damaged_field_is_named(bench, place, value):
    whole = json.loads(saved())
    owner = whole["swap"]
    for step in place[:-1]:
        owner = owner[step]
    owner[place[-1]] = value
    assert_one_sentence(bench(saved=json.dumps(whole)), "saved.json", place[-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("swap --rank 64", "sets its own ranks"),
        ("swap --slots 16", "sets its own ranks"),
        ("swap --no-stock", "sets its own ranks"),
        ("swap --chart chart.png", "has no chart"),
        ("--zipf-layers 4", "is for the swap level"),
    ],
)
def test_options_of_another_level(bench, arguments, message):
    assert_one_sentence(bench(*arguments.split()), message)


def test_saved_results_have_no_chart_either(bench):
    assert_one_sentence(bench("--chart", "chart.png", saved=saved()), "has no chart")


@pytest.mark.parametrize(
    ("arguments", "levels"),
    [("", {"engine.comparison", "layer"}), ("swap --layers 6", {"swap.steps"})],
)
def test_only_its_own_name_runs_the_level(bench, mocker, monkeypatch, arguments, levels):
    monkeypatch.delenv("MOELORA_CPU", raising=False)
    monkeypatch.setenv("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    runs = {
        name: mocker.patch(f"moelora_plugin.commands.bench.{name}.run", return_value=[])
        for name in ("engine.comparison", "layer", "swap.steps")
    }
    mocker.patch("moelora_plugin.commands.bench.timing.bytes_per_microsecond")
    mocker.patch("torch.cuda.is_available", return_value=True)
    mocker.patch("torch.cuda.get_device_name", return_value="Some card")
    mocker.patch("torch.cuda.mem_get_info", return_value=(0, 0))
    assert bench(*arguments.split())[0] == 0
    assert {name for name, run in runs.items() if run.called} == levels
    for call in runs["swap.steps"].call_args_list:
        assert (call.args[0].model.layers, call.args[0].zipf_layers) == (6, 2)
