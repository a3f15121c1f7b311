"""Stand-ins for the ops that choose experts, group (token, expert) pairs and sum over them."""

from collections.abc import Callable

import torch
from torch import Tensor


def topk_softmax(
    weights: Tensor,
    ids: Tensor,
    source_rows: Tensor,
    logits: Tensor,
    renormalize: bool = False,
    bias: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> None:
    _choose(weights, ids, source_rows, logits.float().softmax(-1), renormalize, bias, is_padding)


def topk_sigmoid(
    weights: Tensor,
    ids: Tensor,
    source_rows: Tensor,
    logits: Tensor,
    renormalize: bool = False,
    bias: Tensor | None = None,
    scale: float = 1.0,
    is_padding: Tensor | None = None,
) -> None:
    _choose(weights, ids, source_rows, logits.float().sigmoid(), renormalize, bias, is_padding)
    weights.mul_(scale)


def _choose(
    weights: Tensor,
    ids: Tensor,
    source_rows: Tensor,
    scores: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    is_padding: Tensor | None,
) -> None:
    tokens, top_k = ids.shape
    # The bias steers the choice and stays out of the weights.
    chosen = (scores if bias is None else scores + bias).topk(top_k).indices
    picked = scores.gather(1, chosen)
    weights.copy_(picked / picked.sum(-1, keepdim=True) if renormalize else picked)
    ids.copy_(chosen)
    source_rows.copy_(torch.arange(tokens * top_k).view(top_k, tokens).T)
    if is_padding is not None:
        ids[is_padding[:tokens].bool()] = -1


def moe_sum(
    pairs: Tensor, out: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None
) -> None:
    if topk_ids is not None:
        # Rows that no expert wrote may hold NaN, so they cannot be weighted by zero.
        pairs = pairs.masked_fill(_local_ids(topk_ids, expert_map)[..., None] < 0, 0)
    out.copy_(pairs.sum(1, dtype=torch.float32))


def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_pairs: Tensor,
    block_experts: Tensor,
    padded_total: Tensor,
    expert_map: Tensor | None = None,
    pair_positions: Tensor | None = None,
) -> None:
    if pair_positions is not None:
        raise NotImplementedError("MOELORA_CPU cannot run this MoE backend: use the Triton one.")
    experts = _local_ids(topk_ids, expert_map).flatten()
    padded_total.fill_(_group(experts, block_size, sorted_pairs, block_experts))


def moe_lora_align_block_size(
    topk_ids: Tensor,
    token_slots: Tensor,
    num_experts: int,
    block_size: int,
    max_loras: int,
    max_pairs: int,
    max_blocks: int,
    sorted_pairs: Tensor,
    block_experts: Tensor,
    padded_totals: Tensor,
    slot_enabled: Tensor,
    active_slots: Tensor,
    expert_map: Tensor | None = None,
) -> None:
    experts = _local_ids(topk_ids, expert_map)
    for slot in active_slots.tolist():
        if slot >= 0 and slot_enabled[slot]:
            padded_totals[slot] = _group(
                experts.masked_fill(token_slots[: len(experts), None] != slot, -1).flatten(),
                block_size,
                sorted_pairs.view(max_loras, -1)[slot],
                block_experts.view(max_loras, -1)[slot],
            )


def _local_ids(topk_ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """This rank's index for each expert, or -1 for padding and for another rank's expert."""
    ids = topk_ids.long()
    if expert_map is None:
        return ids
    is_padding = (ids < 0) | (ids >= len(expert_map))
    return expert_map[ids.masked_fill(is_padding, 0)].long().masked_fill(is_padding, -1)


def _group(experts: Tensor, block_size: int, sorted_pairs: Tensor, block_experts: Tensor) -> int:
    """Lays out each expert's pairs in whole blocks, and returns the length in use."""
    # The kernels take an index past the last pair as padding.
    sorted_pairs.fill_(len(experts))
    block_experts.fill_(-1)
    block = 0
    for expert in experts[experts >= 0].unique().tolist():
        for pairs in (experts == expert).nonzero().flatten().split(block_size):
            sorted_pairs[block * block_size :][: len(pairs)] = pairs
            block_experts[block] = expert
            block += 1
    return block * block_size


OPS: list[Callable[..., object]] = [
    topk_softmax,
    topk_sigmoid,
    moe_sum,
    moe_align_block_size,
    moe_lora_align_block_size,
]
