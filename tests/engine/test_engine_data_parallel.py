"""Two engines behind one server, whose experts serve each other's tokens."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from hosts import needs
from launching import announcements
from merging import Merged
from parity import assert_matches_peft, matches
from racing import two_saves, versions_in_responses
from server import serve
from two_engines import load_while_serving

from moelora_patches.vllm.versions.release import since

pytestmark = needs("0.35")
AT_START = ("per_expert", "fused_with_attention", "all_linear")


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
    options = {"data_parallel_size": 2, "api_server_count": 1, "max_loras": 4}
    options["enable_expert_parallel"] = is_expert_parallel
    # From 0.36, vLLM does not start with its routes that load and unload.
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": str(int(not since("0.36")))}
    with serve(toy, mode, AT_START, folder, variables, **options) as server:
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


@pytest.mark.skipif(since("0.36"), reason="this vLLM has no such routes here")
def test_adapters_cannot_change_once_it_serves(toy, server):
    case = toy.case("per_expert")
    assert_matches_peft(server.on_rank(0), [case])
    for status, text in (
        server.load("late", toy.adapter_path("fused")),
        server.load("per_expert", toy.adapter_path("fused"), load_inplace=True),
        server.unload("per_expert"),
    ):
        assert (status, "--lora-modules" in text) == (400, True), text
    assert server.models() == {"base", *AT_START}
    assert_matches_peft(server.on_rank(1), [case])


@needs("0.36")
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
        "replaced": "every rank holds the same adapters, and keeps them",
        "removed": "cannot be unloaded",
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
@needs("0.36")
def test_a_router_that_sees_a_share_of_the_batch_is_refused(toy, tmp_path):
    """Under sequence-parallel MoE, with no LoRA layer on the experts to stop the start."""
    router = Merged(toy, "tinker").silence_experts().add("model.layers.0.mlp.gate").case("router")
    options = {"data_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True}
    options |= {"api_server_count": 1, "lora_target_modules": "gate"}
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "0"}
    with (
        pytest.raises(AssertionError),
        serve(toy, "torch", [router.adapter], tmp_path, variables, **options),
    ):
        pass
    assert "other rows than the batch's tokens" in (tmp_path / "server.log").read_text()
