"""Each quantised backend behind an expert map, and on a GPU in a CUDA graph that is replayed."""

from dataclasses import replace

import pytest
import torch
from test_quantised import Quantised, fp8_without_a_gpu  # noqa: F401
from test_stages import assign

from moelora_plugin.commands.bench.timing import capture

ON_TRITON = ["fp8_channel", "fp8_block", "int8", "triton_int4"]
ON_MARLIN = ["marlin_mxfp4", "marlin_gptq4", "marlin_nvfp4"]


def batch_on_two_ranks(hosted, tokens):
    """This rank holds the even experts, and each token's first choice lives on the other."""
    x, local = hosted.case.batch(tokens)
    everywhere = 2 * local.experts
    everywhere[:, 0] += 1
    local.experts[:, 0] = -1
    assign(hosted.slots, local)
    return x, replace(local, experts=everywhere), local


def check_replays(hosted, tokens):
    device = hosted.case.device
    numbers = torch.arange(2 * hosted.case.shape.experts, dtype=torch.int32, device=device)
    expert_map = torch.where(numbers % 2 == 0, numbers // 2, -1)
    x, routing, _ = batch_on_two_ranks(hosted, tokens)
    out = torch.empty_like(x)

    def run():
        out.copy_(hosted.layer(x, routing, expert_map))

    replay = capture([run]).replay if x.is_cuda else run
    for _ in range(2):  # with other inputs, experts and adapters than those it captured
        inputs, everywhere, local = batch_on_two_ranks(hosted, tokens)
        x.copy_(inputs)
        routing.experts.copy_(everywhere.experts)
        routing.weights.copy_(everywhere.weights)
        replay()
        hosted.check(out, inputs, local)


@pytest.mark.parametrize("name", ON_TRITON)
def test_on_triton(device, name):
    hosted = Quantised(name, device)
    for tokens in (8, 600) if device.type == "cuda" else (8,):
        check_replays(hosted, tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_MARLIN)
def test_on_marlin(name):
    hosted = Quantised(name, torch.device("cuda"))
    for tokens in (8, 600):
        check_replays(hosted, tokens)
