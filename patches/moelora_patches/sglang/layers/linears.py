"""LoRA on a linear layer, around its GEMM. The host's forward keeps its bias, gather and reduce."""

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.layers import linear

from moelora_plugin.adapters.shards.linear_shard import LinearShard, Slice, column_slices, share
from moelora_plugin.pool.linear_context import LinearContext

_COLUMNS = linear.ColumnParallelLinear, linear.MergedColumnParallelLinear, linear.QKVParallelLinear
CLASSES = (*_COLUMNS, linear.RowParallelLinear, linear.ReplicatedLinear)
_PARTS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def shard_of(name: str, layer: Any) -> LinearShard:
    rank, ranks = get_group_rank_size(getattr(layer, "tp_group", None))
    columns, slices = range(layer.input_size), [Slice(layer.output_size, range(layer.output_size))]
    if isinstance(layer, linear.RowParallelLinear):
        columns = share(layer.input_size, rank, ranks)
    elif isinstance(layer, _COLUMNS):
        copies = dict.fromkeys((1, 2), getattr(layer, "num_kv_head_replicas", 1))
        sizes = getattr(layer, "output_sizes", None) or [layer.output_size]
        slices = column_slices(sizes, copies, rank, ranks)
    parent, _, leaf = name.rpartition(".")
    parts = tuple(f"{parent}.{part}" for part in _PARTS.get(leaf, ()))
    return LinearShard(columns, tuple(slices), parts, layer.params_dtype)


@dataclass(frozen=True)
class Linear:
    host: Any

    def bind(self, context: LinearContext) -> None:
        """Decorates the layer's own method object, since the host's models test its class."""
        host_apply = self.host.quant_method.apply

        def apply(layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
            begun = context.begin(x)
            out = host_apply(layer, x, bias)
            context.finish(begun, x, out)
            return out

        self.host.quant_method.apply = apply
