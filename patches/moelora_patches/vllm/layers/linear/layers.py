"""Our linear LoRA layers. They own no weights: the manager binds them to the pool.

Each inherits the host's forward, with its bias, gather and reduce, and also stands for the host's
fully sharded form of its class, which differs only in the slicing.
"""

from typing import Any, ClassVar

import torch
from torch import nn
from vllm.lora import layers as stock
from vllm.lora import utils as host_registry
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA

from moelora_patches.vllm.layers.linear.ops import LinearContext
from moelora_patches.vllm.layers.linear.slicing import HostLinear
from moelora_patches.vllm.layers.linear.weights import weights_reader
from moelora_patches.vllm.versions.lora_parts import apply_skips_lora

_NO_SLOT_WEIGHTS = "moelora's pool holds this layer's adapters. Load them through the LoRA manager."


class PooledLinear(BaseLinearLayerWithLoRA):
    replaces: ClassVar[tuple[type, ...]] = ()

    @classmethod
    def can_replace_layer(
        cls,
        source_layer: nn.Module,
        lora_config: Any,
        packed_modules_list: list[str],
        model_config: Any = None,
    ) -> bool:
        """Where the host would pick one of `replaces`, and so not a wrapper for one model."""
        # A model that brings LoRA classes of its own also reads the buffers of the host's.
        if any(
            one.__module__.startswith("vllm.models.") for one in host_registry._all_lora_classes
        ):
            return False
        for other in host_registry._all_lora_classes:
            if not issubclass(other, PooledLinear) and other.can_replace_layer(
                source_layer=source_layer,
                lora_config=lora_config,
                packed_modules_list=packed_modules_list,
                model_config=model_config,
            ):
                return other in cls.replaces
        return False

    def _init_lora_stream_context(self) -> None:
        self._enable_aux_cuda_stream = False  # the host's dual-stream mode; we have our own

    def create_lora_weights(
        self, max_loras: int, lora_config: Any, model_config: Any = None
    ) -> None:
        self.lora_config = lora_config

    def bind(self, context: LinearContext) -> None:
        self._context, self._handle = context, context.handle
        self._host_applies = apply_skips_lora(self)
        context.base = HostLinear(self.base_layer, context.is_reduced)
        context.host_gemm, weights = self._base_output, weights_reader(self.base_layer)
        self._own_outputs = (
            len(weights().values) if weights and context.allow_own_gemm(weights) else 0
        )

    def _base_output(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self._host_applies:
            return super().apply(x, bias)
        return self.base_layer.quant_method.apply(self.base_layer, x, bias)

    def apply(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if not torch.compiler.is_compiling():  # spares the dispatcher's time
            return self._context.run(x, bias)
        if self._own_outputs:
            return torch.ops.moelora.linear(self._handle, x, bias, self._own_outputs)
        (tip,) = torch.ops.moelora.shrink(self._handle, x)
        # Inductor can miscompile a write to a window of columns, as padded GEMMs return.
        out = self._base_output(x, bias).contiguous()
        torch.ops.moelora.expand(self._handle, tip, x, out)
        return out

    def _apply_lora_to_output(self, x: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        """Leaves the host's `apply` with only the base layer's work."""
        return output

    def set_lora(self, index: int, lora_a: Any, lora_b: Any) -> None:
        raise NotImplementedError(_NO_SLOT_WEIGHTS)

    def reset_lora(self, index: int) -> None:
        raise NotImplementedError(_NO_SLOT_WEIGHTS)


class ColumnParallelLinearWithLoRA(PooledLinear, stock.ColumnParallelLinearWithLoRA):
    replaces: ClassVar[tuple[type, ...]] = (
        stock.ColumnParallelLinearWithLoRA,
        stock.ColumnParallelLinearWithShardedLoRA,
    )
    if hasattr(stock, "MLAKVBProjWithLoRA"):
        replaces += (stock.MLAKVBProjWithLoRA, stock.MLAKVBProjWithShardedLoRA)


class MergedColumnParallelLinearWithLoRA(PooledLinear, stock.MergedColumnParallelLinearWithLoRA):
    replaces = (
        stock.MergedColumnParallelLinearWithLoRA,
        stock.MergedColumnParallelLinearWithShardedLoRA,
    )


class MergedColumnParallelLinearVariableSliceWithLoRA(
    PooledLinear, stock.MergedColumnParallelLinearVariableSliceWithLoRA
):
    replaces = (stock.MergedColumnParallelLinearVariableSliceWithLoRA,)


class QKVParallelLinearWithLoRA(PooledLinear, stock.QKVParallelLinearWithLoRA):
    replaces = stock.QKVParallelLinearWithLoRA, stock.QKVParallelLinearWithShardedLoRA


class MergedQKVParallelLinearWithLoRA(PooledLinear, stock.MergedQKVParallelLinearWithLoRA):
    replaces = stock.MergedQKVParallelLinearWithLoRA, stock.MergedQKVParallelLinearWithShardedLoRA


class RowParallelLinearWithLoRA(PooledLinear, stock.RowParallelLinearWithLoRA):
    replaces = stock.RowParallelLinearWithLoRA, stock.RowParallelLinearWithShardedLoRA


class ReplicatedLinearWithLoRA(PooledLinear, stock.ReplicatedLinearWithLoRA):
    replaces: ClassVar[tuple[type, ...]] = (stock.ReplicatedLinearWithLoRA,)
    if hasattr(stock, "GateLinearWithLoRA"):  # 0.19 has a class of its own for routers
        replaces += (stock.GateLinearWithLoRA,)

    def _base_output(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self._host_applies:
            return super()._base_output(x, bias)
        answer = self.base_layer(x)  # a router's own forward may choose another dtype
        return answer[0] if self.base_layer.return_bias else answer


CLASSES = (
    ColumnParallelLinearWithLoRA,
    MergedColumnParallelLinearWithLoRA,
    MergedColumnParallelLinearVariableSliceWithLoRA,
    QKVParallelLinearWithLoRA,
    MergedQKVParallelLinearWithLoRA,
    RowParallelLinearWithLoRA,
    ReplicatedLinearWithLoRA,
)
