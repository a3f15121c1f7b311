"""Two engines behind one server, whose experts serve each other's tokens."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hosts import needs
from launching import announcements
from parity import assert_matches_peft
from server import serve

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
    with serve(toy, mode, AT_START, folder, **options) as server:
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
