"""How the host shards a linear layer, and so which share of the LoRA work falls to this rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_reduce
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)

from moelora_plugin.adapters.shards.linear_shard import (
    LinearShard,
    Slice,
    Slicing,
    column_slices,
    share,
)


def output_slices(linear: Any) -> list[Slice]:
    """With no padding, and no KV head repeated for other ranks."""
    sizes = list(getattr(linear, "output_sizes", None) or [linear.output_size])
    if getattr(linear, "padding_size", 0):
        sizes.pop()
    if not isinstance(linear, ColumnParallelLinear):
        return [Slice(size, range(size)) for size in sizes]
    copies = dict.fromkeys(getattr(linear, "replicated_shard_ids", ()), linear.tp_size)
    if isinstance(linear, QKVParallelLinear):
        copies = dict.fromkeys((1, 2), linear.num_kv_head_replicas)
        del sizes[3:]  # what a subclass adds, only the host's wrapper for it can size
    return column_slices(sizes, copies, linear.tp_rank, linear.tp_size)


def input_columns(linear: Any) -> range:
    """Those of the whole weight that this rank holds."""
    if isinstance(linear, RowParallelLinear):
        return share(linear.input_size, linear.tp_rank, linear.tp_size)
    return range(linear.input_size)


def slice_layer(
    linear: Any, parts: Sequence[str], is_fully_sharded: bool, slices: Sequence[Slice] = ()
) -> Slicing:
    """Fully sharded, the factor that every rank would hold whole is cut along its long side."""
    rank, ranks = linear.tp_rank, linear.tp_size
    columns, slices = input_columns(linear), slices or output_slices(linear)
    may_cut = is_fully_sharded and ranks > 1 and ranks == get_tensor_model_parallel_world_size()

    def shard(columns: range, slices: Sequence[Slice]) -> LinearShard:
        return LinearShard(columns, tuple(slices), tuple(parts), linear.params_dtype)

    if isinstance(linear, RowParallelLinear):
        if may_cut and len(slices) == 1 and linear.output_size % ranks == 0:
            cut, (whole,) = share(linear.output_size, rank, ranks), slices
            own = shard(columns, [Slice(whole.size, whole.rows[cut.start : cut.stop])])
            return Slicing(own, first_output=cut.start, is_reduced=True)
    elif isinstance(linear, ColumnParallelLinear) and may_cut and linear.input_size % ranks == 0:
        columns = share(linear.input_size, rank, ranks)
        return Slicing(shard(columns, slices), first_input=columns.start, is_reduced=True)
    return Slicing(shard(columns, slices))


def _splits_inputs(linear: Any) -> bool:
    return isinstance(linear, RowParallelLinear) and linear.tp_size > 1


def dora_fault(linear: Any, slicing: Slicing) -> str | None:
    """Why the lengths of this layer's adapted rows cannot be found."""
    if slicing.is_reduced:
        return "--fully-sharded-loras leaves no rank with all of its factors"
    if _splits_inputs(linear) and linear.tp_size != get_tensor_model_parallel_world_size():
        return "this model shards that layer over a group of its own"
    if any(name.startswith("input_") for name, _ in linear.named_parameters()):
        return "that layer rounds its inputs by a fixed scale, which hides its weights"
    return None


@dataclass(frozen=True)
class HostLinear:
    """A `BaseLinear`."""

    linear: Any
    has_own_outputs: bool  # each rank adapts other outputs, as when it is fully sharded

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear.quant_method.apply(self.linear, x, None)

    def bias(self) -> torch.Tensor | None:
        return self.linear.bias

    def sum_over_inputs(self, partial: torch.Tensor) -> torch.Tensor:
        return tensor_model_parallel_all_reduce(partial) if _splits_inputs(self.linear) else partial

    @property
    def adds_bias(self) -> bool:
        return self.has_own_outputs or not _splits_inputs(self.linear) or self.linear.tp_rank == 0
