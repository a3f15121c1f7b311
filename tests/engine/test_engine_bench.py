"""The engine benchmark from end to end, on a tiny model and the CPU."""

import pytest
import torch
from hosts import needs

from moelora_plugin.commands.bench import report
from moelora_plugin.commands.bench.engine import comparison, grouping, scenarios
from moelora_plugin.commands.bench.engine.cases import Case
from moelora_plugin.commands.bench.presets import Model, Preset, Trunk
from moelora_plugin.commands.bench.results import Results

TINY = Model("tiny", Preset(8, 2, 128, 64), 2, Trunk("qwen3_moe", 4, 2, 32, 3072, 2))
CASES = (Case("decode", "step", 1, 1, 8, 17), Case("chat", "total", 4, 2, 32, 3, 0.5, "zipf"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="`moelora bench engine` runs it on a GPU")
@needs("0.36")
def test_a_wave_is_saved_and_survives_a_later_failure(monkeypatch, capsys):
    # Stock has no expert LoRA in this mode, so its engine stops.
    monkeypatch.setenv("MOELORA_CPU", "1")
    monkeypatch.delenv("TRITON_INTERPRET")
    ours = scenarios.pairing("attention", TINY, 8, CASES)
    results, saved = Results("CPU", {}), []
    room_for_one = grouping.needed_bytes([ours], TINY)
    comparison.run(
        [ours, ours.for_stock()],
        2,
        1e4,
        room_for_one,
        results,
        lambda: saved.append(results.to_json()),
    )

    assert ["failures" in text for text in saved] == [False, True]
    assert all('"attention"' in text for text in saved)
    (fault,) = results.faults()  # so the adapter has an effect, and the routing is spread
    assert "its stock engine stopped" in fault
    assert "Stock vLLM has no plain torch LoRA" in capsys.readouterr().err
    run = results.scenarios["attention"]
    assert run.columns == ("moelora", "limit", "moelora, no adapter", "base")
    assert (run.repeats, [row.case for row in run.rows]) == (2, ["decode", "chat"])
    chat = run.rows[1].serving["moelora"]
    assert 0 < chat.per_token_p50 <= chat.per_token_p99 and chat.tokens_per_second > 0
    assert [row.tensors for row in run.loads] == [2 * (8 * 3 + 4), 4 * (8 * 3 + 4)]
    # Without a GPU, only the shared weights are counted.
    assert {facts.gpu_bytes for facts in run.facts.values()} == {2 * 8 * 3 * 128 * 64 * 2}
    assert "on experts and attention" in report.render(results)
