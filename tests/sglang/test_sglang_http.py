"""`sglang serve` on a loopback port, with its routes that load and unload adapters."""

import dataclasses
import json
import shutil
import socket
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hanging import hanging
from launching import TIMEOUT_SECONDS, end, launch, tail
from parity import NEW_TOKENS, TOP_LOGPROBS, Toy, assert_matches_peft, matches
from server import Server
from sglang_engine import options_and_variables, scored_request, top_logprobs

ADMIN_KEY = "of-this-test"  # from 1.0, SGLang loads and unloads only with one


class SglangServer(Server):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._headers["Authorization"] = f"Bearer {ADMIN_KEY}"

    def generate(self, cases):
        status, text = self.request("/generate", **scored_request(cases))
        assert status == 200, text
        return [(one["output_ids"], top_logprobs(one["meta_info"])) for one in json.loads(text)]

    def load(self, name, path, **options):
        return self.request("/load_lora_adapter", lora_name=name, lora_path=str(path), **options)

    def unload(self, name):
        return self.request("/unload_lora_adapter", lora_name=name)


@pytest.fixture
def toy(tmp_path):
    return Toy("qwen3_moe", tmp_path)


@pytest.fixture
def server(toy, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options, variables = options_and_variables(toy.path, tmp_path)
    command = Path(sysconfig.get_path("scripts"), "sglang")
    arguments = [command, "serve", "--port", str(port), "--admin-api-key", ADMIN_KEY]
    for name, value in options.items():
        arguments += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    arguments += ["--enable-metrics", "--lora-paths", f"fused={toy.adapter_path('fused')}"]
    variables["MOELORA_READ_TIMEOUT"] = "5"
    process = launch(arguments, "torch", log := tmp_path / "server.log", variables)
    try:
        server = SglangServer(port, "sglang serve", log, process.pid)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not server.is_healthy():
            assert process.poll() is None and time.monotonic() < deadline, tail(log)
            time.sleep(0.5)
        yield server
    finally:
        end(process)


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
        _, text = server.request(
            "/generate",
            input_ids=case.prompt,
            lora_path="late",
            sampling_params={"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True},
            return_logprob=True,
            top_logprobs_num=TOP_LOGPROBS,
        )
        answer = json.loads(text)
        assert matches(case, (answer["output_ids"], top_logprobs(answer["meta_info"])))
        assert_matches_peft(server, [dataclasses.replace(case, adapter="late")])
        assert server.unload("late")[0] == 200
