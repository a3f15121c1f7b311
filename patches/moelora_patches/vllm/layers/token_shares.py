"""Sequence-parallel MoE, where each tensor-parallel rank takes one equal run of the batch."""

from vllm.distributed.parallel_state import get_dp_group, get_tp_group
from vllm.forward_context import get_forward_context

from moelora_kernels.linear.layer import WHOLE
from moelora_plugin.pool.token_slots import TokenSlots


def share_of(rows: int, token_slots: TokenSlots) -> tuple[int, int]:
    """For a layer that gets so many rows in this step."""
    by_engine, group = get_forward_context().dp_metadata.num_tokens_across_dp_cpu, get_tp_group()
    tokens = int(by_engine[get_dp_group().rank_in_group])  # with the padding of a CUDA graph
    if rows != tokens and rows == -(-tokens // group.world_size):
        return group.rank_in_group, group.world_size
    if rows != tokens and token_slots.checks_rows:  # before that, the start-up checks judge it
        raise RuntimeError(
            f"A LoRA layer got {rows} of the batch's {tokens} tokens, so their adapters are "
            "unknown. Report this model and its flags to moelora."
        )
    return WHOLE
