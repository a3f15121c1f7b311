"""LoRA on a linear layer, around its GEMM. The host's forward keeps its bias, gather and reduce."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.layers import linear

from moelora_patches.sglang.layers import ops
from moelora_plugin.adapters.base_model import LinearLayer, is_router, refused_extras
from moelora_plugin.adapters.shards.linear_shard import LinearShard, Slice, column_slices, share
from moelora_plugin.pool.linear_context import LinearContext

_COLUMNS = linear.ColumnParallelLinear, linear.MergedColumnParallelLinear, linear.QKVParallelLinear
_CLASSES = (*_COLUMNS, linear.RowParallelLinear, linear.ReplicatedLinear)
# Their forward multiplies by the weight itself.
BARE_ROUTERS = (
    *("BailingMoEGate", "Glm4MoeGate", "Glm4MoeLiteGate", "LagunaMoEGate", "LLaDA2MoeGate"),
    *("MoEGate", "TinyGemmLinear"),
)
_LATENTS = "fused_qkv_a_proj_with_mqa"
_PARTS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "qkvr": ("wq_du", "wk_dv", "wv_dv", "wr_du"),
    _LATENTS: ("q_a_proj", "kv_a_proj_with_mqa"),
}


def _kind(module: Any) -> type:
    return getattr(module, "parent_cls", type(module))  # the Transformers backend subclasses each


def is_served(name: str, module: Any) -> bool:
    # Where ranks share Mamba's one group, a loader of its own spreads the rows.
    has_copies = name.endswith(".in_proj") and _kind(module) is linear.ColumnParallelLinear
    return (_kind(module) in _CLASSES and not has_copies) or _is_qkvr(module)


def _is_qkvr(module: Any) -> bool:
    return type(module).__name__ == "InklingQKVRLinear"


def _kv_copies(host: Any) -> int:
    if _is_qkvr(host):
        return host.output_sizes[1] // (host.inkling_num_kv_heads * host.inkling_head_dim)
    return getattr(host, "num_kv_head_replicas", 1)


def _pairs_apart(rows: Slice, head_size: int) -> Slice:
    """Within each head, the even rows and then the odd ones."""
    order = torch.tensor(rows.rows).view(-1, head_size // 2, 2).mT
    return Slice(rows.size, tuple(order.flatten().tolist()))


def _adapted(context: LinearContext, host_call: Callable[..., Any]) -> Callable[..., Any]:
    """`host_call` takes the rows first, and answers with its output, or a tuple that starts so."""
    add = ops.changing(functools.partial(context.finish, None))

    def call(x: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        is_compiling = torch.compiler.is_compiling()
        begun = None if is_compiling else context.begin(x)
        answer = host_call(x, *arguments, **options)
        out = answer[0] if isinstance(answer, tuple) else answer
        if is_compiling:
            add(x, out)
        else:
            context.finish(begun, x, out)
        return answer

    return call


class Linear:
    """Also a `BaseLinear`."""

    context_class: type[LinearContext] = LinearContext

    def __init__(self, name: str, host: Any, owner: Any = None, reorders_qk: bool = False) -> None:
        parent, _, leaf = name.rpartition(".")
        self.name, self.host, self._host_apply = name, host, host.quant_method.apply
        rank, ranks = get_group_rank_size(getattr(host, "tp_group", None))
        # Qwen3-Next's checkpoint has its merged layers whole, in the order of their heads.
        is_by_head = type(owner).__name__ == "Qwen3GatedDeltaNet"
        columns, slices = range(host.input_size), [Slice(host.output_size, range(host.output_size))]
        self._splits_inputs = isinstance(host, linear.RowParallelLinear) and ranks > 1
        self.adds_bias = not self._splits_inputs or rank == 0
        if self._splits_inputs:
            columns = share(host.input_size, rank, ranks)
        elif isinstance(host, _COLUMNS):
            # Under decode context parallelism, neighbouring ranks may share their keys and values.
            kv_ranks = get_group_rank_size(getattr(host, "kv_tp_group", host.tp_group))[1]
            copies = dict.fromkeys((1, 2), _kv_copies(host) * ranks // kv_ranks)
            sizes = (not is_by_head and getattr(host, "output_sizes", None)) or [host.output_size]
            slices = column_slices(sizes, copies, rank, ranks)
            if reorders_qk and isinstance(host, linear.QKVParallelLinear):
                slices[:2] = (_pairs_apart(one, host.head_size) for one in slices[:2])
        elif leaf == _LATENTS:
            sizes = owner.q_lora_rank, host.output_size - owner.q_lora_rank
            slices = [Slice(size, range(size)) for size in sizes]
        parts = tuple(f"{parent}.{part}" for part in _PARTS.get(leaf, ()) if not is_by_head)
        is_whole = _kind(host) is linear.ReplicatedLinear and is_router(name, host.output_size)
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
        adapted = _adapted(context, functools.partial(self._host_apply, self.host))

        def apply(layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
            if isinstance(x, tuple):  # a fusion has quantised it, which counts as a bypass
                return self._host_apply(layer, x, bias)
            return adapted(x, bias)

        context.base, context.has_bias_inside = self, not self.host.skip_bias_add
        self.host.quant_method.apply = apply
        self.host.set_lora = True  # then the host's fusions call the layer

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        return self._host_apply(self.host, x, None)

    def bias(self) -> torch.Tensor | None:
        return self.host.bias

    def sum_over_inputs(self, partial: torch.Tensor) -> torch.Tensor:
        return self.host.tp_group.all_reduce(partial) if self._splits_inputs else partial


class Bare:
    """A whole matrix on every rank, outside the host's linear classes. Also a `BaseLinear`."""

    context_class, adds_bias = LinearContext, True

    def __init__(self, name: str, host: Any, dtype: torch.dtype) -> None:
        self.name, self.host = name, host
        outputs, inputs = host.weight.shape
        slices, is_whole = (Slice(outputs, range(outputs)),), is_router(name, outputs)
        self.shard = LinearShard(range(inputs), slices, (), dtype, is_whole)

    def layers(self) -> Iterator[LinearLayer]:
        (outputs, inputs), has_bias = self.host.weight.shape, self.bias() is not None
        refused = refused_extras(has_bias, self.shard.takes_weight)
        yield LinearLayer(self.name, inputs, outputs, refused=refused)

    def bind(self, context: LinearContext) -> None:
        context.base, self.host.forward = self, _adapted(context, self.host.forward)

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x.to(self.host.weight.dtype), self.host.weight)

    def bias(self) -> torch.Tensor | None:
        return getattr(self.host, "bias", None)

    def sum_over_inputs(self, partial: torch.Tensor) -> torch.Tensor:
        return partial


def is_shared_gate(module: Any, block: Any) -> bool:
    has_expert = getattr(block, "shared_expert", None) is not None
    return has_expert and getattr(block, "shared_expert_gate", None) is module


class SharedGate(Bare):
    """Qwen's gate on its shared expert. The host's kernel would read the weight itself."""

    def __init__(self, name: str, host: Any, block: Any, dtype: torch.dtype) -> None:
        super().__init__(name, host, dtype)
        self._block = block

    def bind(self, context: LinearContext) -> None:
        super().bind(context)
        host_expert = self._block.shared_expert.forward

        def forward(x: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
            return self.host(x).sigmoid() * host_expert(x, *arguments, **options)

        self._block.shared_expert.forward = forward
        # The block now sees no gate, while loaders still find it among the submodules.
        vars(self._block)["shared_expert_gate"] = None
