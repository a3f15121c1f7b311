"""LoRA on a linear layer, around its GEMM. The host's forward keeps its bias, gather and reduce."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.layers import linear

from moelora_plugin.adapters.base_model import LinearLayer, is_router, refused_extras
from moelora_plugin.adapters.shards.linear_shard import LinearShard, Slice, column_slices, share
from moelora_plugin.pool.linear_context import LinearContext

_COLUMNS = linear.ColumnParallelLinear, linear.MergedColumnParallelLinear, linear.QKVParallelLinear
CLASSES = (*_COLUMNS, linear.RowParallelLinear, linear.ReplicatedLinear)
# Their forward multiplies by the weight itself.
BARE_ROUTERS = ("Glm4MoeGate", "Glm4MoeLiteGate", "LLaDA2MoeGate", "MoEGate", "TinyGemmLinear")
_LATENTS = "fused_qkv_a_proj_with_mqa"
_PARTS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    _LATENTS: ("q_a_proj", "kv_a_proj_with_mqa"),
}


class Linear:
    """Also a `BaseLinear`."""

    context_class: type[LinearContext] = LinearContext

    def __init__(self, name: str, host: Any, owner: Any = None) -> None:
        parent, _, leaf = name.rpartition(".")
        self.name, self.host, self._host_apply = name, host, host.quant_method.apply
        rank, ranks = get_group_rank_size(getattr(host, "tp_group", None))
        columns, slices = range(host.input_size), [Slice(host.output_size, range(host.output_size))]
        self._splits_inputs = isinstance(host, linear.RowParallelLinear) and ranks > 1
        self.adds_bias = not self._splits_inputs or rank == 0
        if self._splits_inputs:
            columns = share(host.input_size, rank, ranks)
        elif isinstance(host, _COLUMNS):
            copies = dict.fromkeys((1, 2), getattr(host, "num_kv_head_replicas", 1))
            sizes = getattr(host, "output_sizes", None) or [host.output_size]
            slices = column_slices(sizes, copies, rank, ranks)
        elif leaf == _LATENTS:
            sizes = owner.q_lora_rank, host.output_size - owner.q_lora_rank
            slices = [Slice(size, range(size)) for size in sizes]
        parts = tuple(f"{parent}.{part}" for part in _PARTS.get(leaf, ()))
        is_whole = type(host) is linear.ReplicatedLinear and is_router(name, host.output_size)
        self.shard = LinearShard(columns, tuple(slices), parts, host.params_dtype, is_whole)

    def layers(self) -> Iterator[LinearLayer]:
        """As adapters see it."""
        sizes, shard = [one.size for one in self.shard.slices], self.shard
        first = len(sizes) - len(shard.parts) + 1  # in_proj_qkv has three slices
        sizes = [sum(sizes[:first]), *sizes[first:]]
        refused = refused_extras(self.host.bias is not None, shard.takes_weight)
        for name, size in ((self.name, sum(sizes)), *zip(shard.parts, sizes, strict=False)):
            own = tuple(one.size for one in shard.slices) if name in shard.parts[:1] else ()
            yield LinearLayer(name, self.host.input_size, size, slices=own, refused=refused)

    def bind(self, context: LinearContext) -> None:
        """Decorates the layer's own method object, since the host's models test its class."""

        def apply(layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
            if isinstance(x, tuple):  # a fusion has quantised it, which counts as a bypass
                return self._host_apply(layer, x, bias)
            begun = context.begin(x)
            out = self._host_apply(layer, x, bias)
            context.finish(begun, x, out)
            return out

        context.base, context.has_bias_inside = self, not self.host.skip_bias_add
        self.host.quant_method.apply = apply
        self.host.set_lora = True  # then the host's fusions call the layer

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        return self._host_apply(self.host, x, None)

    def bias(self) -> torch.Tensor | None:
        return self.host.bias

    def sum_over_inputs(self, partial: torch.Tensor) -> torch.Tensor:
        return self.host.tp_group.all_reduce(partial) if self._splits_inputs else partial


def _logits(answer: Any) -> torch.Tensor:
    return answer[0] if isinstance(answer, tuple) else answer


class BareRouter:
    """Also a `BaseLinear`."""

    context_class, adds_bias = LinearContext, True

    def __init__(self, name: str, host: Any, dtype: torch.dtype) -> None:
        self.name, self.host = name, host
        outputs, inputs = host.weight.shape
        self.shard = LinearShard(range(inputs), (Slice(outputs, range(outputs)),), (), dtype, True)

    def layers(self) -> Iterator[LinearLayer]:
        (outputs, inputs), has_bias = self.host.weight.shape, self.bias() is not None
        yield LinearLayer(self.name, inputs, outputs, refused=refused_extras(has_bias, True))

    def bind(self, context: LinearContext) -> None:
        host_forward = self.host.forward

        def forward(x: torch.Tensor, *arguments: Any, **options: Any) -> Any:
            begun = context.begin(x)
            answer = host_forward(x, *arguments, **options)
            context.finish(begun, x, _logits(answer))
            return answer

        context.base, self.host.forward = self, forward

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x.to(self.host.weight.dtype), self.host.weight)

    def bias(self) -> torch.Tensor | None:
        return getattr(self.host, "bias", None)

    def sum_over_inputs(self, partial: torch.Tensor) -> torch.Tensor:
        return partial
