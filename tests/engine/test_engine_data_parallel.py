"""Two engines behind one server, whose experts serve each other's tokens."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
from hosts import needs
from launching import announcements
from merging import Merged
from parity import assert_matches_peft, matches
from racing import two_saves, versions_in_responses
from server import serve
from two_engines import load_while_serving

pytestmark = needs("0.35")
AT_START = ("per_expert", "fused_with_attention", "all_linear")
WITH_CALLS = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": os.path.dirname(__file__)}
WITH_PROBES = {"worker_extension_cls": "worker_probes.OverHttp"}


@pytest.fixture(scope="module")
def toy(toys):
    return toys("qwen3_moe")


@pytest.fixture(
    scope="module",
    params=[
        ("torch", True),
        pytest.param(("torch", False), marks=pytest.mark.full_matrix),
        pytest.param(("interpret", True), marks=pytest.mark.full_matrix),
    ],
    ids=lambda param: f"{param[0]}-{'expert' if param[1] else 'tensor'}_shards",
)
def server(request, toy, tmp_path_factory):
    (mode, is_expert_parallel), folder = request.param, tmp_path_factory.mktemp("server")
    options = {"data_parallel_size": 2, "api_server_count": 1, "max_loras": 5}
    options["enable_expert_parallel"] = is_expert_parallel
    with serve(toy, mode, AT_START, folder, WITH_CALLS, **WITH_PROBES | options) as server:
        assert len(announcements(server.log)) == 2
        yield server


@pytest.mark.parametrize(
    "by_rank",
    [
        (["per_expert"], ["all_linear", "fused_with_attention"]),
        ([None], ["per_expert", "all_linear"]),
        (["fused_with_attention", None], []),
        ([], ["per_expert"]),
    ],
    ids=["different adapters", "one has only the base", "the second idles", "the first idles"],
)
def test_each_rank_matches_peft(toy, server, by_rank):
    batches = [[toy.case(name, size) for name in names for size in (10, 40)] for names in by_rank]
    with ThreadPoolExecutor() as clients:
        checks = [
            clients.submit(assert_matches_peft, server.on_rank(rank), cases)
            for rank, cases in enumerate(batches)
            if cases
        ]
    for check in checks:
        check.result()


def check_replacements(toy, server, tmp_path, responses):
    """Under load, with each request's prompts spread over both ranks."""
    saves = two_saves(toy, "all_linear")
    found = versions_in_responses(server, saves, [{"prompt": [saves[0].prompt] * 4}] * responses)
    assert set(map(frozenset, found)) == {frozenset([(True, False)]), frozenset([(False, True)])}

    # Only the first rank finds this one.
    machines = [tmp_path / name for name in "ab"]
    shutil.copytree(saves[1].path, machines[0] / "adapter")
    machines[1].mkdir()
    folders = os.pathsep.join(map(str, machines))
    assert server.request("/collective_rpc", method="work_in_own_folder", args=[folders])[0] == 200
    assert server.load("policy", saves[0].path)[0] == 200
    assert server.load("policy", "./adapter", load_inplace=True)[0] in (400, 404)
    for rank in range(2):
        assert_matches_peft(server.on_rank(rank), [replace(saves[0], adapter="policy")])
    assert server.unload("policy")[0] == 200


def test_a_replacement_reaches_both_ranks_or_neither(toy, server, tmp_path):
    check_replacements(toy, server, tmp_path, responses=16)


def test_a_change_in_one_ranks_experts_is_a_new_version_on_both(toy, server):
    old, new = (Merged(toy, "peft_per_expert") for _ in range(2))
    for key, b in new.saved.tensors.items():
        if match := re.search(r"layers\.(\d)\.mlp\.experts\.([4-7])\.down_proj\.lora_B", key):
            layer, expert = map(int, match.groups())
            b.neg_()
            weights = new.model.model.layers[layer].mlp.experts.down_proj.data
            weights[expert] -= 2 * new.trained.deltas()[layer, expert, "down"]
    for case in (old.case("before"), new.case("after")):
        assert server.load("policy", case.path, load_inplace=True)[0] == 200
        for rank in range(2):
            assert_matches_peft(server.on_rank(rank), [replace(case, adapter="policy")])
    assert server.unload("policy")[0] == 200


def test_a_full_pool_refuses_until_an_adapter_is_unloaded(toy, server):
    case = toy.case("fused")
    assert [server.load(name, case.path)[0] for name in ("fourth", "fifth")] == [200, 200]
    for name in ("sixth", "fifth"):
        status, text = server.load(name, toy.adapter_path("down_only"), load_inplace=True)
        assert (status, "--max-loras" in text) == (400, True), text
    assert_matches_peft(server.on_rank(0), [replace(case, adapter="fifth")])
    assert [server.unload(name)[0] for name in ("fourth", "fifth")] == [200, 200]
    assert server.load("sixth", case.path)[0] == 200
    assert_matches_peft(server.on_rank(1), [replace(case, adapter="sixth")])
    assert server.unload("sixth")[0] == 200
    assert server.models() == {"base", *AT_START}


@pytest.mark.full_matrix
def test_adapters_are_added_on_both_ranks_or_on_neither_while_it_serves(toy, start, tmp_path):
    cases = list(toy.cases_of_one_prompt(AT_START, 10).values())
    machines = [str(tmp_path / name) for name in "ab"]
    for machine, case in zip(machines, two_saves(toy, "fused"), strict=True):
        shutil.copytree(case.path, f"{machine}/adapter")
    script = partial(load_while_serving, cases[0].prompt, [one.path for one in cases], machines)
    options = {"data_parallel_size": 2, "enable_expert_parallel": True}
    options["worker_extension_cls"] = "worker_probes.OverHttp"
    options["variables"] = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with start(toy, "torch", instead=script, **options) as engine:
        answers, errors = engine.result
    for case, its_answers in zip(cases, answers, strict=True):
        assert all(matches(case, answer) for answer in its_answers)
    for mistake, words in {
        "missing": "No adapter found",
        "differs": "ranks read different bytes",
        "full": "--max-loras",
    }.items():
        assert words in errors[mistake]


@pytest.mark.full_matrix
def test_with_no_experts_a_request_sees_one_version_on_both_ranks(toys, tmp_path):
    toy = toys("qwen3")
    saves = two_saves(toy, "linear_only")
    with serve(toy, "torch", (), tmp_path, data_parallel_size=2, api_server_count=1) as server:
        found = versions_in_responses(server, saves, [{"prompt": [saves[0].prompt] * 32}] * 30)
    assert set(map(frozenset, found)) == {frozenset([(True, False)]), frozenset([(False, True)])}


@pytest.mark.full_matrix
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_four_processes_with_sequence_parallel_moe(toys, tmp_path, family):
    """Routers, shared experts and routed experts each get a rank's half of the batch."""
    toy, names = toys(family), [*AT_START, "dora", "whole_both"]
    options = {"data_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True}
    options |= {"api_server_count": 1, "max_loras": 7, **WITH_PROBES}
    with serve(toy, "torch", names, tmp_path, WITH_CALLS, **options) as server:
        assert json.loads(server.request("/collective_rpc", method="shares")[1])["results"][0] == {
            "shares": 2
        }
        cases = [toy.case(name, size) for name in (None, *names) for size in (9, 40)]
        with ThreadPoolExecutor() as clients:
            ranks = map(server.on_rank, range(2))
            list(clients.map(assert_matches_peft, ranks, (cases, cases[::-3])))
        assert_matches_peft(server.on_rank(1), [toy.case("all_linear")])  # the other idles
        check_replacements(toy, server, tmp_path, responses=16)
