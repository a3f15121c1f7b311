"""Expert LoRA behind vLLM's DeepEP dispatcher, with the library's exchange done over gloo."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hosts import needs
from parity import assert_matches_peft
from server import serve
from test_engine_data_parallel import AT_START, WITH_CALLS

pytestmark = needs("0.36")
OPTIONS = {
    "data_parallel_size": 2,
    "api_server_count": 1,
    "enable_expert_parallel": True,
    "all2all_backend": "deepep_high_throughput",
    "worker_extension_cls": "all_to_all.OverGloo",
}


@pytest.mark.parametrize(
    ("mode", "ranks"),
    [
        ("torch", 1),
        pytest.param("interpret", 1, marks=pytest.mark.full_matrix),
        pytest.param("torch", 2, marks=pytest.mark.full_matrix),
    ],
)
def test_each_rank_matches_peft(toys, tmp_path, mode, ranks):
    toy, options = toys("qwen3_moe-wide"), OPTIONS | {"tensor_parallel_size": ranks}
    cases = [toy.case(name, size) for name in (None, *AT_START) for size in (10, 40)]
    with serve(toy, mode, AT_START, tmp_path, WITH_CALLS, **options) as server:
        assert "DeepEPHTPrepareAndFinalize" in server.log.read_text()
        with ThreadPoolExecutor() as clients:
            list(
                clients.map(
                    assert_matches_peft, map(server.on_rank, range(2)), (cases, cases[::-3])
                )
            )
        assert_matches_peft(server.on_rank(1), cases[2:3])  # the other idles, and may get no row


@pytest.mark.full_matrix
def test_a_dispatcher_that_rounds_the_router_weights_stops_the_start(toys, tmp_path):
    variables = WITH_CALLS | {"TEST_ROUNDS_WEIGHTS": "1"}
    with (
        pytest.raises(AssertionError),
        serve(toys("qwen3_moe-wide"), "torch", (), tmp_path, variables, **OPTIONS),
    ):
        pass
    assert "loses the adapters of its rows" in (tmp_path / "server.log").read_text()
