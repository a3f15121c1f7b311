"""The kernels that the paths call: Triton's, or their torch twins with the same signatures."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from moelora_kernels.launch.tiles import (
    GemmTile,
    GemvTile,
    LinearPlan,
    PairTile,
    RowTile,
    ShrinkTile,
)
from moelora_kernels.linear import absorbed, by_token, head_rows
from moelora_kernels.linear import kernels as linear
from moelora_kernels.linear.layer import LinearLora, LinearWeights, TokenGroups
from moelora_kernels.moe import fp8, fused, gain, gemv, shrink, sort, total
from moelora_kernels.moe.layer import BaseWeights, Fp8Rows, LayerShape, LoraLayer, Routing
from moelora_kernels.moe.staged import by_pair, by_tile, gather
from moelora_kernels.reference import gemv_torch, linear_torch, sorted_torch, staged_torch

_Order = Any  # what a set's own `sort_pairs` returns
_Rows = Tensor | Fp8Rows


class _ShrinkRows(Protocol):
    def __call__(
        self,
        layer: LoraLayer,
        order: _Order,
        x: Tensor,
        tile: ShrinkTile,
        *,
        down: bool,
        is_sorted: bool = False,
    ) -> Tensor: ...


@dataclass(frozen=True)
class Kernels:
    name: str
    # The staged path, by pair
    shrink_pairs: Callable[[LoraLayer, Routing, Tensor, Tensor, PairTile], None]
    activate_pairs: Callable[[LoraLayer, Routing, Tensor, Tensor, Tensor, PairTile], Tensor]
    total_pairs: Callable[[LoraLayer, Routing, Tensor, Tensor, Tensor, PairTile], None]
    scale_pairs: Callable[[LoraLayer, Routing, Tensor, bool], None]
    # The GEMV path
    gate_up_pairs: Callable[
        [LoraLayer, BaseWeights, Routing, Tensor, GemvTile], tuple[Tensor, Tensor]
    ]
    down_pairs: Callable[[LoraLayer, BaseWeights, Routing, Tensor, Tensor, Tensor, GemvTile], None]
    # On sorted rows: both paths, then the staged one, then the fused one
    sort_pairs: Callable[[LoraLayer, Routing, int, int], _Order]
    shrink_rows: _ShrinkRows
    sum_rows: Callable[[Routing, Tensor, Tensor | None, Tensor | None, Tensor], None]
    gather_rows: Callable[[LayerShape, _Order, Tensor, Tensor], Tensor]
    activate_rows: Callable[[LoraLayer, _Order, Tensor, Tensor, Tensor, RowTile], None]
    add_down_rows: Callable[[LoraLayer, _Order, Routing, Tensor, Tensor, RowTile], None]
    gate_up_rows: Callable[
        [LoraLayer, BaseWeights, _Order, _Rows, Tensor, Tensor, GemmTile], Fp8Rows | None
    ]
    quantise_rows: Callable[[Tensor, int], Fp8Rows]
    down_rows: Callable[
        [LoraLayer, BaseWeights, _Order, Routing, _Rows, Tensor, Tensor, GemmTile], None
    ]
    # Linear layers
    shrink_tokens: Callable[[LinearLora, TokenGroups, Tensor, Tensor, LinearPlan], None]
    expand_tokens: Callable[[LinearLora, TokenGroups, Tensor, Tensor, LinearPlan], None]
    multiply_tokens: Callable[
        [LinearLora, TokenGroups, Tensor, LinearWeights, Tensor | None, Tensor, LinearPlan], Tensor
    ]
    # Embeddings, heads, norms and latent attention
    replace_logits: Callable[[LinearLora, TokenGroups, Tensor, Tensor | None, Tensor], None]
    embed_tokens: Callable[[LinearLora, Tensor, Tensor, int, Tensor], None]
    scale_tokens: Callable[[LinearLora, Tensor, Tensor], None]
    absorb_tokens: Callable[[LinearLora, TokenGroups, Tensor, Tensor, bool], None]


TRITON = Kernels(
    "Triton",
    by_pair.shrink_pairs,
    by_pair.activate_pairs,
    by_pair.total_pairs,
    gain.scale_pairs,
    gemv.gate_up_pairs,
    gemv.down_pairs,
    sort.sort_pairs,
    shrink.shrink_rows,
    total.sum_rows,
    gather.gather_rows,
    by_tile.activate_rows,
    by_tile.add_down_rows,
    fused.gate_up_rows,
    fp8.quantise_rows,
    fused.down_rows,
    linear.shrink_tokens,
    linear.expand_tokens,
    linear.multiply_tokens,
    head_rows.replace_logits,
    by_token.embed_tokens,
    by_token.scale_tokens,
    absorbed.absorb_tokens,
)
TORCH = Kernels(
    "torch",
    staged_torch.shrink_pairs,
    staged_torch.activate_pairs,
    staged_torch.total_pairs,
    staged_torch.scale_pairs,
    gemv_torch.gate_up_pairs,
    gemv_torch.down_pairs,
    sorted_torch.sort_pairs,
    sorted_torch.shrink_rows,
    staged_torch.sum_rows,
    sorted_torch.gather_rows,
    sorted_torch.activate_rows,
    sorted_torch.add_down_rows,
    sorted_torch.gate_up_rows,
    sorted_torch.quantise_rows,
    sorted_torch.down_rows,
    linear_torch.shrink_tokens,
    linear_torch.expand_tokens,
    linear_torch.multiply_tokens,
    linear_torch.replace_logits,
    linear_torch.embed_tokens,
    linear_torch.scale_tokens,
    linear_torch.absorb_tokens,
)
