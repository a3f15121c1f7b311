"""LoRA on `kv_b_proj`, which latent attention absorbs in decoding and calls on other rows."""

from dataclasses import replace

import torch

from moelora_kernels.linear import linear_path
from moelora_kernels.linear.layer import TokenGroups
from moelora_plugin.pool.linear_context import LinearContext, kernel_rows
from moelora_plugin.tuning.linear_rule import BATCH_SIZES, linear_plan


def group_rows(row_slots: torch.Tensor, slots: int) -> TokenGroups:
    """On the device, with no sync."""
    ordered, rows = row_slots.sort(stable=True)
    edges = torch.arange(slots + 1, dtype=ordered.dtype, device=ordered.device)
    return TokenGroups(rows.int(), torch.searchsorted(ordered, edges, out_int32=True))


class LatentContext(LinearContext):
    @property
    def slots(self) -> int:
        return self._layer.slots

    @property
    def is_in_batch(self) -> bool:
        """Prefills never run in a CUDA graph."""
        return self.is_served and self.is_adapted and bool(self.token_slots.adapters)

    def absorb(self, x: torch.Tensor, out: torch.Tensor, is_query: bool) -> None:
        """Both are [the batch's first tokens, heads, columns]."""
        if len(x) and self._has_work(x):
            self.kernels.absorb_tokens(self._layer, self.token_slots.groups, x, out, is_query)

    def expand(self, x: torch.Tensor, out: torch.Tensor, groups: TokenGroups) -> None:
        layer, x = self._layer, kernel_rows(x.to(out.dtype))
        plan = replace(linear_plan(layer, BATCH_SIZES[-1]), overlap=False)  # for any number of rows
        shrunk = linear_path.new_shrunk(layer, plan, x)
        linear_path.shrink(self.kernels, plan, layer, groups, x, shrunk)
        linear_path.expand(self.kernels, plan, layer, groups, shrunk, out.view(len(x), -1))
