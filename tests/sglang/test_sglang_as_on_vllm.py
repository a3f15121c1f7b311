"""The trainers' layouts, the races and the soak of the vLLM tests, on `sglang serve`."""

import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from merging import Merged
from parity import Toy, assert_matches_peft
from racing import WEIGHTS, WRITERS, race, two_saves
from sglang_server import serve
from soak import Soak
from test_sglang_parity import SLOTS
from trainers import TRAINERS

VERSIONS = None, "fused", "per_expert", "down_only", "fused_with_attention"


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return Toy("qwen3_moe", tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="module")
def server(toy, tmp_path_factory):
    flags = "--enable-metrics", "--enable-lora", "--max-lora-rank=16", "--lora-target-modules=all"
    slots = f"--{SLOTS.replace('_', '-')}=3"
    with serve(toy, tmp_path_factory.mktemp("server"), *flags, slots) as server:
        yield server


def test_every_trainers_layout(toy, server):
    cases = [Merged(toy, trainer).case() for trainer in TRAINERS]
    for case in cases:
        status, text = server.load(case.adapter, case.path)
        assert status == 200, text
    assert_matches_peft(server, [toy.case(None), *cases])
    assert {server.unload(case.adapter)[0] for case in cases} == {200}


@pytest.mark.parametrize("loads", [40, pytest.param(1000, marks=pytest.mark.full_matrix)])
def test_a_load_that_races_a_writer_gets_one_whole_save_or_a_400(toy, server, tmp_path, loads):
    outcomes = race(server, two_saves(toy, "fused"), tmp_path, loads)
    print(*sorted(outcomes.items()), sep="\n")
    assert outcomes.total() == loads and server.is_healthy()
    assert len({writer for writer, outcome in outcomes if outcome != "refused"}) >= len(WRITERS) - 2


def test_an_unload_that_overtakes_a_request(toy, server):
    case = toy.case("fused")
    assert server.load("overtaken", case.path)[0] == 200
    with ThreadPoolExecutor(1) as client:
        asked = client.submit(server.complete, "overtaken", case.prompt)
        time.sleep(0.4)
        assert server.unload("overtaken")[0] == 200
    status, text = asked.result()
    assert status == 400 and "unloaded as this request arrived" in text

    assert server.load("overtaken", case.path)[0] == 200
    with server.long_request("overtaken", case.prompt, is_streamed=True) as client:
        (events := client.getresponse()).readline()  # it runs
        assert server.unload("overtaken")[0] == 200
        assert b'"length"' in events.read()
    assert_matches_peft(server, [toy.case(None)])


@pytest.mark.parametrize("operations", [600, pytest.param(6000, marks=pytest.mark.full_matrix)])
def test_soak(toy, server, tmp_path, operations):
    cut = shutil.copytree(toy.adapter_path("fused"), tmp_path / "cut")
    (cut / WEIGHTS).write_bytes((cut / WEIGHTS).read_bytes()[:-100])
    bad_paths = [cut, toy.adapter_path("rank_32"), tmp_path / "missing"]
    soak = Soak(server, toy.cases_of_one_prompt(VERSIONS, 18), bad_paths, tmp_path)
    print(outcomes := soak.run(range(operations)))
    assert len(outcomes) == 8 and outcomes["answered"] > operations / 10
    for tenant in soak.tenants:
        soak.unload(tenant, random.Random())
    figures = server.metrics()
    assert figures["moelora_evictions_total"] and not figures["moelora_loaded_adapters"]
    assert server.is_healthy()
