"""The slots of the rows that a rank's experts receive from data-parallel ranks, in the worker."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from moelora_patches.vllm.layers import token_shares
from moelora_patches.vllm.layers.support import refusal
from moelora_plugin.pool.token_slots import TokenSlots

_MOST_BITS = 12  # of a router weight's 24; a 16-bit activation keeps no more than the rest
_DIGIT = 64  # a bfloat16 holds numbers below it exactly
_REMEDY = "Pass --all2all-backend allgather_reducescatter"

# From rows, router weights and expert ids to the host's five results, which end with those two.
Dispatch = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], tuple[Any, ...]]


class GatheredSlots:
    """In the form in which the host sends slots along with the tokens of data-parallel ranks."""

    def __init__(self, token_slots: TokenSlots) -> None:
        self._token_slots, meta = token_slots, SimpleNamespace(token_lora_mapping=self)
        self.punica_wrapper = SimpleNamespace(token_mapping_meta=meta)
        self.local_token_lora_mapping: torch.Tensor | None = None  # the host writes this
        self.rows = 0  # of this rank, in the last call

    def __getitem__(self, rows: slice) -> torch.Tensor:
        """The host asks for the first of the batch, also where it has a later share of it."""
        self.rows = count = rows.stop
        first = token_shares.share_of(count, self._token_slots)[0] * count
        return self._token_slots.padded_slots[first : first + count]

    def take(self) -> torch.Tensor:
        slots, self.local_token_lora_mapping = self.local_token_lora_mapping, None
        if slots is None:
            raise RuntimeError("vLLM gathered tokens without their adapters.")
        return slots


class DispatchedSlots(GatheredSlots):
    """For all-to-all, which has no field for slots: they go in the router weights' lowest bits.

    Each of a row's weights holds its slot plus 2, since a dispatcher may zero those of other
    ranks' experts. The bits are cleared on arrival, so no result depends on a slot's number.
    """

    def __init__(self, token_slots: TokenSlots, slots: int) -> None:
        super().__init__(token_slots)
        if (bits := (slots + 1).bit_length()) > _MOST_BITS:
            limit = 2**_MOST_BITS - 2
            raise refusal(f"more than {limit} adapters over all-to-all", "Lower --max-loras")
        self._mask = 2**bits - 1
        self.is_checking = False  # in a step whose results nobody reads

    def _carry(
        self,
        dispatch: Dispatch,
        x: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
        slots: torch.Tensor,
    ) -> tuple[Any, ...]:
        marked = weights.float().view(torch.int32) & ~self._mask | (slots + 2)[:, None]
        *others, arrived = dispatch(x, marked.view(torch.float32), ids)
        bits = arrived.float().view(torch.int32)
        self.local_token_lora_mapping = (bits & self._mask).amax(1) - 2
        return *others, (bits & ~self._mask).view(torch.float32)

    def send(
        self,
        dispatch: Dispatch,
        x: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
        expert_map: torch.Tensor,
    ) -> tuple[Any, ...]:
        slots = self[: len(x)]
        if self.is_checking:
            return self._check(dispatch, x, ids, expert_map)
        return self._carry(dispatch, x, weights, ids, slots)

    def _check(
        self, dispatch: Dispatch, x: torch.Tensor, ids: torch.Tensor, expert_map: torch.Tensor
    ) -> tuple[Any, ...]:
        """Sends rows that spell out their slots: the first to this rank, the next to the next."""
        own, row = (expert_map >= 0).nonzero()[:, 0], torch.arange(len(x), device=x.device)
        choice = torch.arange(ids.shape[1], device=x.device)
        ids = (((own[0] + row * len(own))[:, None] + choice) % len(expert_map)).to(ids.dtype)
        slots = (self._mask - 2 - (own[0] + row) % self._mask).int()
        x = torch.zeros_like(x)
        x[:, 0], x[:, 1] = (slots + 1) % _DIGIT, (slots + 1) // _DIGIT
        results = self._carry(dispatch, x, torch.ones_like(ids), ids, slots)
        rows, ids, slots = results[0], results[-2], self.take()
        is_right = rows.itemsize > 1 and rows.ndim == 2 and len(rows) == len(slots) == len(ids)
        if is_right:
            is_routed = torch.isin(ids, own).any(1)
            low, high = rows[is_routed, :2].float().round().T
            is_right = len(low) > 0 and bool((low + high * _DIGIT - 1 == slots[is_routed]).all())
        if not is_right:
            raise refusal("an all-to-all backend that loses the adapters of its rows", _REMEDY)
        self.local_token_lora_mapping = torch.full_like(slots, -1)
        return results
