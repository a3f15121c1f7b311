"""SGLang's layers with no engine around them, for benchmarks and tests."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish
from sglang.srt.server_args import ServerArgs

from moelora_kernels.moe.layer import BaseWeights, Routing


@functools.cache
def configure_one_rank() -> None:
    """What a scheduler sets up before it builds a model. A lone rank needs no process group."""
    arguments = ServerArgs(model_path="dummy", moe_runner_backend="triton")
    publish(arguments, role="test", ranks=SpawnRanks(world_rank=0))
    initialize_moe_config()
    get_parallel().override_permanently(tp_group=SimpleNamespace(world_size=1, rank_in_group=0))


def experts_on(base: BaseWeights, top_k: int, routed_scale: float) -> Any:
    """A FusedMoE on SGLang's Triton runner. It shares the weights, and leaves its input intact."""
    configure_one_rank()
    experts, hidden, width = base.down.shape
    with base.down.device:
        layer = FusedMoE(
            *(experts, hidden, width),
            layer_id=0,
            top_k=top_k,
            params_dtype=base.down.dtype,
            inplace=False,
            routed_scaling_factor=routed_scale,
        )
    layer.w13_weight.data, layer.w2_weight.data = base.gate_up, base.down
    return layer


def run(layer: Any, x: torch.Tensor, routing: Routing) -> torch.Tensor:
    return layer(x, StandardTopKOutput(routing.weights, routing.experts, router_logits=None))
