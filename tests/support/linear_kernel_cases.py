"""Random linear layers with adapters, laid out in an arena by hand, and a float32 reference."""

from dataclasses import dataclass

import torch
from layer_cases import FP8_TOLERANCE, draw, relative_error, to_fp8, tolerance, uneven

from moelora_kernels.linear import linear_path
from moelora_kernels.linear.layer import LinearLora, LinearWeights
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

    def check_own_gemm(self, kernels, plan, tokens, *, fp8=False, has_bias=True):
        shape, (x, _) = self.layer.shape, self.batch(tokens)
        sizes = 1, sum(shape.outputs), shape.inputs
        exact = uneven(torch.randn(sizes, device=x.device) * shape.inputs**-0.5)[0].to(x.dtype)
        weights, bias = (
            LinearWeights(exact),
            x.new_empty(len(exact)).normal_() if has_bias else None,
        )
        if fp8:
            values, scales, exact = (one[0] for one in to_fp8(exact[None], 128, 128))
            weights = LinearWeights(values, scales.T.contiguous().T)
        groups = self.token_slots.groups
        out = linear_path.multiply(kernels, plan, self.layer, groups, x, weights, bias)
        base = x.float() @ exact.float().T + (0 if bias is None else bias)
        expected = self._adapted(x, base)
        errors = (out.float() - expected).norm(dim=1) / expected.norm(dim=1)
        # On FP8 the GEMM rounds its inputs, which the reference does not.
        assert errors.max() < (FP8_TOLERANCE if fp8 else tolerance(shape.dtype))
        return out

    def _adapted(self, x, base):
        shape, expected = self.layer.shape, base.to(torch.float32, copy=True)
        slices, slots = expected.split(shape.outputs, 1), self.token_slots.slots[: len(x)]
        for (slot, part), (a, b, scale) in self.factors.items():
            slices[part][slots == slot] += (
                scale * x[slots == slot].float() @ (b.float() @ a.float()).T
            )
        assert relative_error(base, expected) > 0.1
        return expected

    def check(self, out, x, base):
        shape, slots = self.layer.shape, self.token_slots.slots[: len(x)]
        expected = self._adapted(x, base)
        untouched = expected == base
        assert torch.equal(out[untouched & (slots < 0)[:, None]], base[slots < 0].flatten())
        errors = (out.float() - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < tolerance(shape.dtype)
        return float(errors.max())
