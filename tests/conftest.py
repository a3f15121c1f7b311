"""Without a GPU, this process runs Triton's interpreter and vLLM's CPU platform."""

import os

import pytest
import torch

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
if not torch.cuda.is_available():
    os.environ.update(TRITON_INTERPRET="1", MOELORA_CPU="interpret")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Triton either interprets or compiles in one process, so each machine runs one of the two."""
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton compiles on this machine; `-m gpu` runs the same test")
    return torch.device(request.param)


def pytest_addoption(parser):
    parser.addoption(
        "--full-matrix",
        action="store_true",
        help="test every family in every CPU mode, offline and through vllm serve",
    )
    parser.addoption("--fast", action="store_true", help="leave out the tests marked slow")


def pytest_collection_modifyitems(config, items):
    markers = {"slow"} if config.getoption("--fast", default=False) else set()
    if not config.getoption("--full-matrix", default=False):
        markers.add("full_matrix")
    left_out = [item for item in items if any(map(item.get_closest_marker, markers))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
