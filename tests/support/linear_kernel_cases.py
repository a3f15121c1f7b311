"""Random linear layers with adapters, laid out in an arena by hand, and a float32 reference."""

from dataclasses import dataclass

import torch
from layer_cases import draw, relative_error, tolerance

from moelora_kernels.linear import linear_path
from moelora_kernels.linear.layer import LinearLora
from moelora_kernels.table import ENTRY_SHAPE, scale_word
from moelora_plugin.pool.token_slots import TokenSlots


@dataclass
class LinearCase:
    layer: LinearLora
    factors: dict  # (slot, slice) to (A, B, scale)
    token_slots: TokenSlots

    @classmethod
    def make(cls, shape, ranks, device, *, max_tokens=256, lora_dtype=None, seed=0):
        """`ranks` has a rank for each slot and slice; 0 leaves the slice out."""
        torch.manual_seed(seed)
        dtype, factors, pieces = lora_dtype or shape.dtype, {}, []
        table = torch.zeros((len(ranks), shape.table_rows, *ENTRY_SHAPE), dtype=torch.int64)

        def store(matrix):
            offset = sum(map(len, pieces))
            gap = torch.full((8 + -matrix.numel() % 8,), torch.nan, dtype=dtype)
            pieces.extend([matrix.flatten(), gap])
            return offset

        for slot, slice_ranks in enumerate(ranks):
            for part, (rank, outputs) in enumerate(zip(slice_ranks, shape.outputs, strict=True)):
                if rank:
                    a, b = draw(rank, shape.inputs, dtype=dtype), draw(outputs, rank, dtype=dtype)
                    scale = 0.5 + float(torch.rand(()))
                    factors[slot, part] = a.to(device), b.to(device), scale
                    words = [store(a), store(b.T), rank, scale_word(scale)]
                    table[slot].flatten(0, 1)[part] = torch.tensor(words)
        largest = max(map(max, ranks))
        layer = LinearLora(shape, torch.cat(pieces).to(device), table.to(device), largest)
        return cls(layer, factors, TokenSlots(max_tokens, device, len(ranks)))

    def batch(self, tokens):
        """Inputs and the base layer's outputs. Every slot and base take turns, shuffled."""
        shape, slots = self.layer.shape, self.layer.slots
        adapters = ((torch.arange(tokens) + 1) % (slots + 1))[torch.randperm(tokens)]
        self.token_slots.update(adapters.tolist(), range(1, slots + 1))
        sizes = (tokens, shape.inputs), (tokens, sum(shape.outputs))
        return [torch.randn(size, device=self.layer.arena.device).to(shape.dtype) for size in sizes]

    def add_to(self, out, kernels, plan, x):
        groups, shrunk = self.token_slots.groups, linear_path.new_shrunk(self.layer, plan, x)
        linear_path.shrink(kernels, plan, self.layer, groups, x, shrunk)
        linear_path.expand(kernels, plan, self.layer, groups, shrunk, out)
        return out

    def check(self, out, x, base):
        shape, expected = self.layer.shape, base.to(torch.float32, copy=True)
        slices, slots = expected.split(shape.outputs, 1), self.token_slots.slots[: len(x)]
        for (slot, part), (a, b, scale) in self.factors.items():
            slices[part][slots == slot] += (
                scale * x[slots == slot].float() @ (b.float() @ a.float()).T
            )
        assert relative_error(base, expected) > 0.1
        untouched = expected == base
        assert torch.equal(out[untouched & (slots < 0)[:, None]], base[slots < 0].flatten())
        errors = (out.float() - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < tolerance(shape.dtype)
        return float(errors.max())
