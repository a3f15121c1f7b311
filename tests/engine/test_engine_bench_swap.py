"""The swap level from end to end, on a tiny model and the CPU."""

import pytest
import torch
from hosts import needs

from moelora_plugin.commands.bench import report, worker
from moelora_plugin.commands.bench.presets import Model, Preset, Trunk
from moelora_plugin.commands.bench.results import Results
from moelora_plugin.commands.bench.swap import plan, steps
from moelora_plugin.commands.bench.swap.traffic import Traffic

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="`moelora bench swap` runs it on a GPU"
)

TINY = Model("tiny", Preset(4, 2, 128, 64), 2, Trunk("qwen3_moe", 2, 1, 32, 6144, 2))
PLAN = plan.Plan(
    TINY,
    zipf_layers=1,
    repeats=2,
    decoding=plan.Decoding(requests=2, prompt=4, length=2048, quiet_steps=2, settling_steps=4),
    traffic=Traffic(20, (8, 64), clients=16, requests=32, prompt=2, new_tokens=(2, 3)),
)


@pytest.fixture
def measure(monkeypatch, tmp_path):
    """measure(plan, mode) runs stock in that mode, and moelora on plain torch."""
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setenv("MOELORA_HOST_GB", "0.001")  # the user's, which would drop adapters
    monkeypatch.setattr("moelora_plugin.commands.bench.swap.resources._ENGINE_BYTES", 0)

    def run(planned, stock_mode):
        def variables(kind, *others):
            mode = {"MOELORA_CPU": stock_mode if kind == "stock" else "1"}
            return worker.engine_variables(kind, *others) | mode

        monkeypatch.setattr("moelora_plugin.commands.bench.swap.pair.engine_variables", variables)
        results, saved = Results("CPU", {}), tmp_path / "swap.json"
        steps.run(
            planned, torch.device("cpu"), results, lambda: saved.write_text(results.to_json())
        )
        assert Results.load(saved) == results
        print(report.render(results))
        return results

    return run


def check_moelora(swap):
    per_expert, shared_outer = swap.residency
    assert per_expert.adapter_bytes == swap.copy.adapter_bytes == plan.adapter_bytes(TINY, 16)
    assert per_expert.resident == 8 < shared_outer.resident
    for row in swap.residency:
        assert row.resident == row.pool_bytes // row.adapter_bytes
        assert 1 <= row.overhead < 1.1
    ours = swap.zipf.engines["moelora"]
    assert ours.reserved_bytes == 8 * plan.adapter_bytes(PLAN.zipf_model, 64)
    assert ours.evictions > 0  # so the adapters do not all fit
    assert len(ours.tokens_per_second) == len(swap.stalls["moelora"].gap_ms) == PLAN.repeats


@needs("0.35")
def test_moelora_is_measured_though_stock_stops(measure, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")  # spares the cores their imports
    results = measure(PLAN, "1")  # in which stock has no expert LoRA
    assert "Stock vLLM has no plain torch LoRA" in capsys.readouterr().err
    stall, zipf = results.faults()  # so every adapter has an effect
    assert "the stock engine of the stall part stopped" in stall
    assert "the stock engine of the zipf part stopped" in zipf
    check_moelora(results.swap)


@pytest.mark.full_matrix
@needs("0.35")
def test_both_engines(measure):
    results = measure(PLAN, "interpret")
    assert results.faults() == []
    check_moelora(results.swap)
    stock, ours = (results.swap.zipf.engines[kind] for kind in ("stock", "moelora"))
    assert stock.reserved_bytes == ours.reserved_bytes
    assert stock.adapter_effects == pytest.approx(ours.adapter_effects, rel=0.25)
    assert len(results.swap.stalls["stock"].gap_ms) == PLAN.repeats
    assert "times stock's throughput" in report.render(results)
