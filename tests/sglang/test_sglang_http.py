"""`sglang serve` on a loopback port, with its routes that load and unload adapters."""

import base64
import dataclasses
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hanging import hanging
from parity import Toy, assert_matches_peft, matches
from sglang_server import serve
from test_sglang_parity import SLOTS


@pytest.fixture
def toy(tmp_path):
    return Toy("qwen3_moe", tmp_path)


@pytest.fixture
def server(toy, tmp_path):
    flags = "--enable-metrics", "--lora-paths", f"fused={toy.adapter_path('fused')}"
    with serve(toy, tmp_path, *flags, MOELORA_READ_TIMEOUT="5") as server:
        yield server


def test_adapters_come_and_go_and_bad_ones_leave_it_serving(toy, server, tmp_path):
    assert "moelora replaced the LoRA manager" in server.log.read_text()
    first = [toy.case(None), toy.case("fused")]
    assert_matches_peft(server, first)

    late = dataclasses.replace(toy.case("fused_with_attention"), adapter="late")
    assert server.load("late", late.path)[0] == 200
    assert_matches_peft(server, [*first, late])
    assert {"fused", "late"} <= server.models()

    cut = shutil.copytree(late.path, tmp_path / "cut")
    weights = Path(cut, "adapter_model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-100])
    for name, path, words in (
        ("bad", cut, "moelora refuses"),
        ("bad", toy.adapter_path("rank_32"), "--max-lora-rank"),
        ("bad", tmp_path / "missing", "missing"),
        ("late", toy.adapter_path("down_only"), "already"),
    ):
        status, text = server.load(name, path)
        assert status == 400 and words in json.loads(text)["error_message"], text
    assert "bad" not in server.models()
    assert server.request("/generate", input_ids=late.prompt, lora_path="bad")[0] == 400
    assert_matches_peft(server, [*first, late])

    figures = server.metrics()
    counts = [
        figures[f"moelora_{name}"] for name in ("loads_total", "refusals_total", "loaded_adapters")
    ]
    assert counts == [2, 4, 2] and figures["moelora_pool_used_bytes"] > 0

    # Requests are served while a read hangs.
    hung = shutil.copytree(late.path, tmp_path / "hung")
    with hanging(hung / "adapter_model.safetensors"), ThreadPoolExecutor(1) as client:
        load = client.submit(server.load, "hung", hung)
        time.sleep(0.5)
        assert_matches_peft(server, [*first, late])
        assert not load.done() and "MOELORA_READ_TIMEOUT" in load.result()[1]

    # The same for tensors, which here turn out to be none.
    body = {"config_dict": {}, "serialized_named_tensors": [base64.b64encode(b"slow").decode()]}
    with ThreadPoolExecutor(1) as client:
        load = client.submit(
            server.request, "/load_lora_adapter_from_tensors", lora_name="slow", **body
        )
        time.sleep(0.5)
        assert_matches_peft(server, [*first, late])
        assert not load.done() and "moelora refuses" in load.result()[1]

    assert server.unload("late")[0] == 200
    assert server.unload("late")[0] == 400
    assert "late" not in server.models()
    assert_matches_peft(server, first)

    # SGLang reads a dropped adapter again for a request.
    folder = shutil.copytree(late.path, tmp_path / "again")
    assert server.load("late", folder)[0] == server.unload("late")[0] == 200
    assert_matches_peft(server, [late])
    assert server.unload("late")[0] == 200
    shutil.copytree(toy.adapter_path("down_only"), folder, dirs_exist_ok=True)
    status, text = server.request("/generate", input_ids=late.prompt, lora_path="late")
    assert status == 400 and "other weights than those that were loaded" in text

    # The name is free again, and neither the pool nor the prefix cache has its old weights.
    same_prompt = toy.cases_of_one_prompt(["down_only", "per_expert"], 20)
    for case in same_prompt.values():
        assert server.load("late", case.path, pinned=True)[0] == 200
        assert matches(case, server.complete("late", case.prompt)[1])
        assert_matches_peft(server, [dataclasses.replace(case, adapter="late")])
        assert server.unload("late")[0] == 200


def test_overlap_loading_and_the_metrics_of_a_small_pool(toy, tmp_path):
    names = "fused", "per_expert", "down_only"
    limit = "--max-host-loras" if SLOTS == "max_device_loras" else "--max-loaded-loras"
    flags = "--enable-lora-overlap-loading", f"--{SLOTS.replace('_', '-')}", "1", limit, "2"
    paths = (f"{name}={toy.adapter_path(name)}" for name in names[:2])
    with serve(toy, tmp_path, *flags, "--enable-metrics", "--lora-paths", *paths) as server:
        assert_matches_peft(server, [toy.case(name) for name in names[:2]])
        assert_matches_peft(server, [toy.case(None)])
        assert server.load(names[2], toy.adapter_path(names[2]))[0] == 200
        assert_matches_peft(server, [toy.case(names[2])])
        assert server.unload(names[2])[0] == 200
        figures = server.metrics()
    assert figures["moelora_host_evictions_total"] == 1  # the user's unload is none
    assert figures["moelora_wait_seconds_count"] == 3 and figures["moelora_wait_seconds_sum"] > 0
