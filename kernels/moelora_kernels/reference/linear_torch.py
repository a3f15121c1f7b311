"""Torch twins of the kernels in `linear`, with the same signatures."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from moelora_kernels.launch.tiles import LinearPlan
from moelora_kernels.linear.layer import (
    NEVER,
    ROWS_ENTRY,
    SCALE_BLOCK,
    WITHOUT_BASE,
    LinearLora,
    LinearWeights,
    TokenGroups,
)
from moelora_kernels.table import entry_factors


def _runs(
    layer: LinearLora, groups: TokenGroups, count: int
) -> Iterator[tuple[torch.Tensor, int, int, torch.Tensor, torch.Tensor, float]]:
    """Tokens, slot, slice, A, B and scale, for each slot's tokens among the `count` rows."""
    for slot, (first, end) in enumerate(itertools.pairwise(groups.bounds.tolist())):
        tokens = groups.tokens[first:end].long() - groups.share[0] * count
        entries = layer.table[slot].flatten(0, 1)
        for part, outputs in enumerate(layer.shape.outputs if end > first else ()):
            factors = entry_factors(layer.arena, entries[part], layer.shape.inputs, outputs)
            yield tokens[(tokens >= 0) & (tokens < count)], slot, part, *factors


def shrink_tokens(
    layer: LinearLora, groups: TokenGroups, x: torch.Tensor, shrunk: torch.Tensor, plan: LinearPlan
) -> None:
    shrunk.zero_()
    for tokens, _, part, a, _, scale in _runs(layer, groups, len(x)):
        shrunk[tokens, 0, part, : len(a)] = scale * x[tokens].float() @ a.T


def expand_tokens(
    layer: LinearLora,
    groups: TokenGroups,
    shrunk: torch.Tensor,
    out: torch.Tensor,
    plan: LinearPlan,
) -> None:
    slices = out.split(layer.shape.outputs, 1)
    for tokens, slot, part, _, b, _ in _runs(layer, groups, len(out)):
        total = shrunk[tokens, :, part, : len(b)].sum(1) @ b
        use, gain, bias = _vectors(layer, slot, part)
        total += 0 if use == WITHOUT_BASE else slices[part][tokens]
        slices[part][tokens] = (total * (1 + gain) + bias if use else total).to(out.dtype)


def _vectors(layer: LinearLora, slot: int, part: int) -> tuple[int, torch.Tensor, torch.Tensor]:
    sizes = layer.shape.outputs
    *offsets, use, _ = layer.table[slot].flatten(0, 1)[len(sizes) + part].tolist()
    gain, bias = (layer.arena[at : at + sizes[part]].float() for at in offsets)
    return use, gain, bias


def _replaced_rows(
    arena: torch.Tensor, entry: Sequence[int], length: int
) -> tuple[torch.Tensor | None, torch.Tensor]:
    """Views of their numbers, if they have any, and of the rows."""
    numbers_at, rows_at, count, are_first = entry
    rows = arena[rows_at : rows_at + count * length].view(count, length)
    if are_first or not count:
        return None, rows
    return arena[numbers_at : numbers_at + count * 4 // arena.itemsize].view(torch.int32), rows


def embed_tokens(
    layer: LinearLora, slots: torch.Tensor, ids: torch.Tensor, first_id: int, out: torch.Tensor
) -> None:
    numbers, slots, size = ids.long() - first_id, slots[: len(out)], out.shape[1]
    for slot in slots[slots >= 0].unique().tolist():
        tokens = (slots == slot) & (numbers >= 0) & (numbers < layer.shape.inputs)
        entries, own, total = layer.table[slot, 0], numbers[tokens], out[tokens].float()
        replaced, rows = _replaced_rows(layer.arena, entries[ROWS_ENTRY].tolist(), size)
        if len(rows):
            replaced = torch.arange(len(rows), device=out.device) if replaced is None else replaced
            places = torch.searchsorted(replaced, own).clamp(max=len(rows) - 1)
            total = torch.where((replaced[places] == own)[:, None], rows[places].float(), total)
        a, b, scale = entry_factors(layer.arena, entries[0], layer.shape.inputs, size)
        out[tokens] = (total + scale * a.T[own] @ b).to(out.dtype)


def scale_tokens(layer: LinearLora, slots: torch.Tensor, out: torch.Tensor) -> None:
    slots = slots[: len(out)]
    for slot in slots[slots >= 0].unique().tolist():
        use, gain, _ = _vectors(layer, slot, 0)
        if use:
            scaled = out[slots == slot] * (1 + gain).repeat(out.shape[1] // len(gain))
            out[slots == slot] = scaled.to(out.dtype)


def absorb_tokens(
    layer: LinearLora, groups: TokenGroups, x: torch.Tensor, out: torch.Tensor, is_query: bool
) -> None:
    _, heads, inputs = x.shape
    for tokens, _, _, a, b, scale in _runs(layer, groups, len(x)):
        by_head, rows = b.unflatten(1, (heads, b.shape[1] // heads)), x[tokens].float()
        if is_query:
            change = torch.einsum("thk,rhk,rn->thn", rows, by_head[..., :inputs], a)
        else:
            change = torch.einsum("thk,rk,rhn->thn", rows, a, by_head[..., -out.shape[2] :])
        out[tokens] = (out[tokens] + scale * change).to(out.dtype)


def replace_logits(
    layer: LinearLora,
    groups: TokenGroups,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    for tokens, slot, *_ in _runs(layer, groups, len(x)):
        entry = layer.table[slot, 0, ROWS_ENTRY].tolist()
        numbers, rows = _replaced_rows(layer.arena, entry, x.shape[1])
        if len(rows) and numbers is None:
            out[tokens], numbers = NEVER, torch.arange(len(rows), device=out.device)
        if numbers is not None:
            logits = x[tokens].float() @ rows.float().T + (0 if bias is None else bias[numbers])
            out[tokens[:, None], numbers] = logits.to(out.dtype)


def multiply_tokens(
    layer: LinearLora,
    groups: TokenGroups,
    x: torch.Tensor,
    weights: LinearWeights,
    bias: torch.Tensor | None,
    shrunk: torch.Tensor,
    plan: LinearPlan,
) -> torch.Tensor:
    shrink_tokens(layer, groups, x, shrunk, plan)
    values = weights.values
    if (scales := weights.scales) is not None:
        rows, columns = (
            torch.arange(size, device=x.device) // SCALE_BLOCK for size in values.shape
        )
        values = values.float() * scales[rows[:, None], columns]
    shift = None if bias is None else bias.to(values.dtype)
    return torch.nn.functional.linear(x.to(values.dtype), values, shift).to(x.dtype)
