"""`moelora bench --host sglang`. SGLang's LoRA runners refuse any device but a GPU."""

import json
import os
from pathlib import Path

import pytest
import torch

from moelora_plugin.cli import main
from moelora_plugin.commands.bench import report
from moelora_plugin.commands.bench.engine import comparison, scenarios
from moelora_plugin.commands.bench.engine.cases import Case
from moelora_plugin.commands.bench.presets import PEERS, Model, Preset, Trunk
from moelora_plugin.commands.bench.results import Results
from moelora_plugin.commands.bench.swap import plan, steps
from moelora_plugin.commands.bench.swap.traffic import Traffic
from moelora_plugin.compat import installed_version, is_since


@pytest.mark.gpu
@pytest.mark.parametrize("peer", PEERS)
def test_the_peer_and_moelora_compute_the_same(capsys, peer):
    grid = "--preset llada2-mini --routing zipf --tokens 1 256 --repeats 1"
    assert main(f"bench layer --host sglang --peer {peer} {grid} --json".split()) == 0
    rows = json.loads(capsys.readouterr().out)["layer"]
    assert [(row["peer"], row["tokens"]) for row in rows] == [(peer, 1), (peer, 256)]
    for row in rows:
        assert 0 < row["error"] < 0.02 and row["adapter_effect"] > 0.5
        assert row["stock_us"] == min(row["plans_us"].values())


@pytest.mark.skipif(torch.cuda.is_available(), reason="`moelora bench engine` runs it on a GPU")
@pytest.mark.skipif(not is_since(installed_version("sglang"), "1.0"), reason="it needs 1.0")
def test_the_engine_level_times_real_servers(monkeypatch):
    monkeypatch.setenv("MOELORA_CPU", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("cpu_host")))
    model = Model("tiny", Preset(8, 2, 128, 64), 2, Trunk("qwen3_moe", 4, 2, 32, 3072, 2))
    cases = Case("decode", "step", 2, 2, 8, 17), Case("chat", "total", 4, 2, 32, 3, 0.5, "zipf")
    ours, results = scenarios.pairing("attention", model, 8, cases), Results("CPU", {})
    comparison.run([ours.on_sglang(PEERS[0])], 2, 1e4, 2**40, results, lambda: None)

    assert results.faults() == []  # so the adapter has an effect, and the routing is spread
    run = results.scenarios["attention"]
    assert run.columns == ("moelora", "limit", "moelora, no adapter", "base")
    assert all(row.base_ms > 0 for row in run.rows) and len(run.rows) == len(run.loads) == 2
    chat = run.rows[1].serving["moelora"]
    assert 0 < chat.per_token_p50 <= chat.per_token_p99 and chat.tokens_per_second > 0
    # Without a GPU, only the shared weights are counted.
    assert {facts.gpu_bytes for facts in run.facts.values()} == {2 * 8 * 3 * 128 * 64 * 2}


@pytest.mark.skipif(torch.cuda.is_available(), reason="`moelora bench swap` runs it on a GPU")
@pytest.mark.skipif(not is_since(installed_version("sglang"), "1.0"), reason="it needs 1.0")
def test_the_swap_level_times_moelora_though_stock_stops(monkeypatch, tmp_path):
    monkeypatch.setenv("MOELORA_CPU", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("cpu_host")), os.pathsep)
    monkeypatch.setattr("moelora_plugin.commands.bench.swap.resources._ENGINE_BYTES", 0)
    model = Model("tiny", Preset(512, 2, 128, 64), 1, Trunk("qwen3_moe", 4, 2, 32, 3072, 1))
    decoding = plan.Decoding(requests=2, prompt=4, length=2048, quiet_steps=8, settling_steps=4)
    results, saved = Results("CPU", {}), tmp_path / "swap.json"
    traffic = Traffic(20, (8, 64), clients=16, requests=64, prompt=2, new_tokens=(2, 3))
    planned = plan.Plan(model, 1, 2, decoding, traffic, PEERS[0])
    steps.run(planned, torch.device("cpu"), results, lambda: saved.write_text(results.to_json()))

    print(report.render(results))
    assert Results.load(saved) == results
    for part, fault in zip(("stall", "zipf"), results.faults(), strict=True):  # and no others
        assert f"the stock engine of the {part} part stopped" in fault
    stall = results.swap.stalls["moelora"]
    assert len(stall.gap_ms) == len(stall.load_ms) == planned.repeats
    per_expert, shared_outer = results.swap.residency
    assert per_expert.resident == 8 < shared_outer.resident and 1 <= per_expert.overhead < 1.01
    zipf = results.swap.zipf.engines["moelora"]
    assert len(zipf.tokens_per_second) == planned.repeats and zipf.evictions > 0
    assert zipf.reserved_bytes == planned.zipf_setups[1].pool_bytes
