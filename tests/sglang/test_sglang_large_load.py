"""Decoding goes on while `sglang serve` loads a large adapter."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from sglang_server import serve

from moelora_plugin.commands.bench.presets import QWEN3_TRUNK, Model, Preset
from moelora_plugin.commands.bench.weights import checkpoint

# One layer keeps a step short, and many experts give the adapter a real one's 18,432 tensors.
TRUNK = replace(QWEN3_TRUNK, heads=2, kv_heads=2, head_size=32, vocabulary=1024, depth=1)
MODEL = Model("wide", Preset(experts=3072, top_k=2, hidden=256, width=96), 1, TRUNK)
RANK, TOKENS, QUIET_STEPS = 64, 8000, 100


def gaps_until(events, is_done):
    """In milliseconds, between the tokens of a stream."""
    times = [time.perf_counter()]
    while not is_done(len(times)):
        line = events.readline()
        assert line and b"[DONE]" not in line
        if line.startswith(b"data:"):
            times.append(time.perf_counter())
    return 1e3 * np.diff(times)


def test_no_step_waits_for_the_load(tmp_path):
    checkpoint.write_model(model := tmp_path / "model", MODEL)
    adapter = checkpoint.write_adapter(tmp_path / "adapter", MODEL.preset, MODEL.layers, RANK)
    flags = [
        *(
            "--load-format=dummy",
            f"--context-length={TOKENS + 8}",
            f"--max-total-tokens={2 * TOKENS}",
        ),
        *("--enable-lora", f"--max-lora-rank={RANK}", "--lora-target-modules=all"),
    ]
    with (
        serve(SimpleNamespace(path=model), tmp_path, *flags, MOELORA_POOL_GB="1") as server,
        server.long_request("base", [1, 2, 3], is_streamed=True, tokens=TOKENS) as client,
        ThreadPoolExecutor(1) as loader,
    ):
        events = client.getresponse()
        quiet = gaps_until(events, lambda count: count > 2 * QUIET_STEPS)[QUIET_STEPS:]
        load = loader.submit(server.load, "large", adapter.folder)
        during = gaps_until(events, lambda _: load.done())
        assert load.result()[0] == 200, load.result()
    print(
        f"{adapter.size / 2**20:.0f} MiB in {adapter.tensors} tensors took {during.sum():.0f} ms. "
        f"The longest gap was {during.max():.0f} ms, against {quiet.max():.0f} ms before."
    )
    assert during.max() < during.sum() / 10
