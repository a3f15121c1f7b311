"""Cut this rank's shard out of a canonical adapter, and lay it out as the pool holds it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from moelora_kernels.layer import LayerShape
from moelora_kernels.table import ENTRY_SHAPE, Target, scale_bits
from moelora_plugin.adapters.canonical import CanonicalAdapter, Factors
from moelora_plugin.errors import AdapterError


@dataclass(frozen=True)
class LayerShard:
    """What this rank holds of one MoE layer. The host may pad `hidden` and `width`."""

    experts: int
    hidden: int
    width: int
    gated: bool
    local_expert: Mapping[int, int]  # by the expert's number in the whole model
    columns: slice  # of the whole expert width

    @classmethod
    def whole(cls, shape: LayerShape) -> "LayerShard":
        local = {expert: expert for expert in range(shape.experts)}
        gated = shape.activation.gated
        return cls(shape.experts, shape.hidden, shape.width, gated, local, slice(None))


@dataclass(frozen=True)
class PackedAdapter:
    data: torch.Tensor  # flat
    table: torch.Tensor  # [every layer's experts, targets, words]; offsets are into `data`

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


@dataclass(frozen=True)
class _Block:
    values: torch.Tensor  # [count, rank, at most `length`]
    length: int
    offset: int
    source: str

    @property
    def stride(self) -> int:
        """From one expert's factor to the next; 0 for a shared one."""
        count, rank, _ = self.values.shape
        return rank * self.length if count > 1 else 0

    def view(self, data: torch.Tensor) -> torch.Tensor:
        count, rank, _ = self.values.shape
        return data[self.offset : self.offset + count * rank * self.length].view(count, rank, -1)


class _Layout:
    """Hands out offsets first, so that the data is copied once, into its final buffer."""

    def __init__(self) -> None:
        self.blocks: list[_Block] = []
        self.size = 0

    def add(self, values: torch.Tensor, kept: list[int], length: int, source: str) -> _Block:
        if len(values) > 1 and len(kept) < len(values):
            values = values[kept]
        block = _Block(values, length, self.size, source)
        self.blocks.append(block)
        self.size += len(values) * values.shape[1] * length
        return block


def _lay_out_layer(
    layout: _Layout, all_factors: list[Factors], shard: LayerShard, table: np.ndarray
) -> None:
    placed_a: dict[tuple[int, range | tuple[int, ...], bool], _Block] = {}
    for factors in all_factors:
        kept = [i for i, expert in enumerate(factors.experts) if expert in shard.local_expert]
        if not kept:
            continue
        a, b = factors.a, factors.b.transpose(1, 2)
        is_down = factors.target is Target.DOWN
        if is_down:
            a, a_length, b_length = a[..., shard.columns], shard.width, shard.hidden
        else:
            b, a_length, b_length = b[..., shard.columns], shard.hidden, shard.width
        identity = (id(factors.a), factors.experts, is_down)
        if identity not in placed_a:
            placed_a[identity] = layout.add(a, kept, a_length, f"{factors.source}.lora_A")
        a_block = placed_a[identity]
        b_block = layout.add(b, kept, b_length, f"{factors.source}.lora_B")
        scale = scale_bits(factors.scale)
        for position, index in enumerate(kept):
            table[shard.local_expert[factors.experts[index]], factors.target] = (
                a_block.offset + position * a_block.stride,
                b_block.offset + position * b_block.stride,
                factors.rank,
                scale,
            )


def _is_finite(values: torch.Tensor) -> bool:
    # aminmax passes NaN on, and needs no temporary of the adapter's size.
    return values.numel() == 0 or all(bound.isfinite() for bound in values.aminmax())


def pack(
    adapter: CanonicalAdapter,
    shards: Mapping[str, LayerShard],
    dtype: torch.dtype,
    *,
    pin_memory: bool = False,
) -> PackedAdapter:
    """`shards` lists the layers in the order of the pool's table."""
    table = np.zeros((sum(shard.experts for shard in shards.values()), *ENTRY_SHAPE), np.int64)
    layout, first = _Layout(), 0
    for name, shard in shards.items():
        _lay_out_layer(layout, adapter.get(name, []), shard, table[first : first + shard.experts])
        first += shard.experts

    data = torch.empty(layout.size, dtype=dtype, pin_memory=pin_memory)
    for block in layout.blocks:
        view, used = block.view(data), block.values.shape[2]
        if used < block.length:
            view[..., used:] = 0
            view = view[..., :used]
        view.copy_(block.values)
    if not _is_finite(data):
        culprit = next(block for block in layout.blocks if not _is_finite(block.view(data)))
        if _is_finite(culprit.values.float()):
            raise AdapterError(
                f"{culprit.source!r} has values too large for {dtype}. "
                "Serve the model and its adapters in bfloat16."
            )
        raise AdapterError(
            f"{culprit.source!r} holds NaN or infinite values. "
            "Use a checkpoint from before the training diverged."
        )
    return PackedAdapter(data, torch.from_numpy(table))
