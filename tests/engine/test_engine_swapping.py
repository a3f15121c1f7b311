"""A server with a small pool and prefix caching, whose adapters change while it serves."""

import dataclasses
import http.server
import json
import os
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from hanging import hanging
from hosts import needs
from launching import PREFIX_CACHING, TIMEOUT_SECONDS
from parity import assert_matches_peft, matches
from safetensors.torch import load_file, save_file
from server import serve
from soak import Soak
from toy_models import MAX_LENGTH

from moelora_plugin.scheduling.adapter_scheduler import READ_AHEAD

VERSIONS = ("fused", "per_expert", "down_only", "fused_with_attention")
READ_TIMEOUT = 5
PROMPT_TOKENS = 18  # a block of the prefix cache


def float16_bytes(path):
    weights = load_file(Path(path, "adapter_model.safetensors"))
    return 2 * sum(tensor.numel() for tensor in weights.values())


@pytest.fixture(scope="module")
def toy(toys):
    return toys("qwen3_moe")


@pytest.fixture(scope="module")
def cases(toy):
    cases = toy.cases_of_one_prompt((None, *VERSIONS), PROMPT_TOKENS)
    last = {name: case.reference.logprobs[PROMPT_TOKENS - 1] for name, case in cases.items()}
    assert all((last[a] - last[b]).abs().max() > 0.2 for a in last for b in last if a != b)
    return cases


class SlowHub(http.server.BaseHTTPRequestHandler):
    asked, may_answer = threading.Event(), threading.Event()

    def do_GET(self):
        self.asked.set()
        self.may_answer.wait(TIMEOUT_SECONDS)
        self.send_error(404)


@pytest.fixture(scope="module")
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SlowHub) as hub:
        threading.Thread(target=hub.serve_forever).start()
        yield f"http://127.0.0.1:{hub.server_port}"
        SlowHub.may_answer.set()
        hub.shutdown()


@pytest.fixture(
    scope="module",
    params=[
        ("torch", 1),
        pytest.param(("torch", 2), marks=pytest.mark.full_matrix),
        pytest.param(("gpu", 1), marks=pytest.mark.gpu),
    ],
    ids=lambda param: "{}-{}".format(*param),
)
def shared_server(request, toy, cases, hub, tmp_path_factory):
    (mode, ranks), folder = request.param, tmp_path_factory.mktemp("server")
    pool_bytes = 2 * float16_bytes(cases["fused"].path) // ranks * (1 if ranks == 1 else 1.5)
    variables = {"MOELORA_POOL_GB": repr(pool_bytes / 2**30), "HF_HOME": str(folder / "hub")}
    variables |= {"HF_ENDPOINT": hub, "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
    search_path = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables |= {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": os.pathsep.join(search_path)}
    variables["MOELORA_READ_TIMEOUT"] = str(READ_TIMEOUT)
    options = {"max_cpu_loras": 4, "tensor_parallel_size": ranks, **PREFIX_CACHING}
    options["worker_extension_cls"] = "worker_probes.OverHttp"
    with serve(toy, mode, (), folder, variables, **options) as server:
        server.mode, server.ranks, server.pool_bytes = mode, ranks, pool_bytes
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    for name in shared_server.models() - {"base"}:
        shared_server.unload(name)


@pytest.fixture
def bad_paths(cases, tmp_path):
    cut, poisoned = (shutil.copytree(cases["fused"].path, tmp_path / name) for name in "ab")
    weights = load_file(cut / "adapter_model.safetensors")
    save_file(
        {k: v * torch.nan for k, v in weights.items()}, poisoned / "adapter_model.safetensors"
    )
    (cut / "adapter_model.safetensors").write_bytes(b"\x10")
    return [cut, poisoned, tmp_path / "missing"]


def test_a_replacement_gets_no_cached_block_of_the_old_version(server, cases, bad_paths, tmp_path):
    def cache_hits(version):
        before = server.metrics()["vllm:prefix_cache_hits_total"]
        assert matches(cases[version], server.complete("policy", cases[version].prompt)[1])
        return server.metrics()["vllm:prefix_cache_hits_total"] - before

    for version in ("fused_with_attention", "per_expert"):
        shutil.copytree(cases[version].path, tmp_path / "policy", dirs_exist_ok=True)
        assert server.load("policy", tmp_path / "policy", load_inplace=True)[0] == 200
        assert (cache_hits(version), cache_hits(version)) == (0, 16)
    for path in bad_paths:
        assert server.load("policy", path, load_inplace=True)[0] in (400, 404)
        assert cache_hits("per_expert") == 16
    assert "Reloaded LoRA adapter" not in server.log.read_text()


@needs("0.17")
def test_only_the_client_that_loads_waits_for_a_slow_download(server, cases):
    SlowHub.asked.clear()
    SlowHub.may_answer.clear()
    with ThreadPoolExecutor(1) as client:
        loading = client.submit(server.load, "remote", "someone/adapter")
        try:
            assert SlowHub.asked.wait(60)
            assert server.load("fused", cases["fused"].path)[0] == 200
            assert_matches_peft(server, [cases[None], cases["fused"]])
            assert not loading.done()
        finally:
            SlowHub.may_answer.set()
        assert loading.result()[0] == 404


def crowd_out(server, cases):
    """Fills CPU memory with other adapters."""
    for number in range(4):
        assert server.load(f"other-{number}", cases["down_only"].path)[0] == 200
    for number in range(4):
        assert server.unload(f"other-{number}")[0] == 200
    assert server.metrics()["moelora_loaded_adapters"] == 0


def test_a_second_read_gives_what_was_loaded_or_fails_that_request(server, cases, tmp_path):
    old, new = cases["fused"], cases["per_expert"]
    folder, link = shutil.copytree(old.path, tmp_path / "policy"), tmp_path / "latest"
    link.symlink_to(old.path)
    assert server.load("folder", folder)[0] == server.load("link", link)[0] == 200
    crowd_out(server, cases)
    shutil.copytree(new.path, folder, dirs_exist_ok=True)
    link.unlink()
    link.symlink_to(new.path)

    assert matches(old, server.complete("link", old.prompt)[1])
    status, text = server.complete("folder", old.prompt)
    assert status == 400 and "other weights than those that were loaded" in text
    shutil.rmtree(folder)
    status, text = server.complete("folder", old.prompt)
    assert status == 400 and "had to be read again" in text
    shutil.copytree(old.path, folder)
    assert matches(old, server.complete("folder", old.prompt)[1])
    assert server.load("link", link, load_inplace=True)[0] == 200
    assert matches(new, server.complete("link", new.prompt)[1])


@needs("0.17")
def test_reads_that_hang_delay_only_their_own_adapters(server, cases, tmp_path):
    case, names = cases["fused"], [f"hung-{n}" for n in range(READ_AHEAD + 2)]
    folders = [shutil.copytree(case.path, tmp_path / name) for name in names]
    for name, folder in [("dropped", case.path), *zip(names[1:], folders[1:], strict=True)]:
        assert server.load(name, folder)[0] == 200
    crowd_out(server, cases)

    weights = [folder / "adapter_model.safetensors" for folder in folders]
    with hanging(*weights) as await_reader, ThreadPoolExecutor(len(names)) as clients:
        hung = [clients.submit(server.load, names[0], folders[0])]
        await_reader()
        for name in names[1:]:
            hung.append(clients.submit(server.complete, name, case.prompt))
            await_reader()
        assert server.load("new", cases["per_expert"].path)[0] == 200
        assert matches(case, server.complete("dropped", case.prompt)[1])
        assert not any(one.done() for one in hung)
        for status, text in (one.result() for one in hung):
            assert status == 400 and f"timed out: nothing came for {READ_TIMEOUT} s" in text
    assert matches(case, server.complete(names[1], case.prompt)[1])


@needs("0.17")
def test_a_read_pauses_only_while_requests_run(server, cases):
    def pauses_in_a_load(name):
        server.request("/collective_rpc", method="start_counting_pauses")
        assert server.load(name, cases["per_expert"].path)[0] == 200
        _, answer = server.request("/collective_rpc", method="stop_counting_pauses")
        return [worker["pauses"] for worker in json.loads(answer)["results"]]

    assert not any(pauses_in_a_load("alone"))
    # More samples than one batch holds, so that decoding outlasts the load on a GPU too.
    body = {"model": "base", "prompt": [1], "max_tokens": MAX_LENGTH - 1, "n": 64}
    body |= {"ignore_eos": True, "stream": True}
    with server.hanging_up("/v1/completions", **body) as client, client.getresponse() as tokens:
        assert tokens.readline().startswith(b"data:")
        assert all(pauses_in_a_load("beside"))


def test_metrics_follow_the_pool(server, cases, bad_paths):
    if server.ranks > 1:
        pytest.skip("the sizes below are those of whole adapters")
    before, size = server.metrics(), float16_bytes(cases["fused"].path)
    for name in "abc":  # the pool holds two
        assert server.load(name, cases["fused"].path)[0] == 200
        assert_matches_peft(server, [dataclasses.replace(cases["fused"], adapter=name)])
    assert server.load("bad", bad_paths[0])[0] == 400
    assert server.unload("c")[0] == 200
    after = {k[len("moelora_") :]: v for k, v in server.metrics().items() if "moelora" in k}
    grown = {name: value - before[f"moelora_{name}"] for name, value in after.items()}
    assert after["pool_used_bytes"] == after["pool_free_bytes"] == size
    assert after["host_used_bytes"] == 2 * size
    assert (after["resident_adapters"], after["loaded_adapters"]) == (1, 2)
    assert (grown["loads_total"], grown["evictions_total"], grown["refusals_total"]) == (3, 1, 1)
    assert grown["load_seconds_count"] == grown["wait_seconds_count"] == 3
    assert grown["load_seconds_sum"] > 0 and grown["wait_seconds_sum"] > 0


def memory_in_use(server):
    """In MiB: of the server's processes, and what they hold on a GPU that others may share."""
    root = psutil.Process(server.pid)
    host = sum(one.memory_info().rss for one in (root, *root.children(recursive=True)))
    _, answer = server.request("/collective_rpc", method="gpu_memory")
    gpu = sum(worker["reserved"] for worker in json.loads(answer)["results"])
    assert bool(gpu) == (server.mode == "gpu")
    return host / 2**20, gpu / 2**20


@pytest.mark.parametrize("operations", [800, pytest.param(6000, marks=pytest.mark.full_matrix)])
def test_soak(server, cases, bad_paths, tmp_path, operations):
    soak, before = Soak(server, cases, bad_paths, tmp_path), server.metrics()
    outcomes = soak.run(range(operations // 2))
    halfway = memory_in_use(server)
    outcomes += soak.run(range(operations // 2, operations))
    host, gpu = (now - then for now, then in zip(memory_in_use(server), halfway, strict=True))
    print(f"{dict(outcomes)}; the second half added {host:.1f} MiB, and {gpu:.1f} on the GPU")
    assert len(outcomes) == 8 and outcomes["answered"] > operations / 4
    assert host < 16 and gpu < 16

    for tenant in soak.tenants:
        soak.unload(tenant, random.Random())
    deadline = time.monotonic() + 60
    queues = "vllm:num_requests_running", "vllm:num_requests_waiting"
    while any(map((figures := server.metrics()).get, queues)):
        assert time.monotonic() < deadline, "a request never ends"
        time.sleep(0.2)
    for name in ("moelora_evictions_total", "moelora_host_evictions_total"):
        assert figures[name] > before[name]
    assert figures["moelora_loaded_adapters"] == figures["moelora_host_used_bytes"] == 0
    assert figures["moelora_pool_used_bytes"] == 0
    assert server.is_healthy()
