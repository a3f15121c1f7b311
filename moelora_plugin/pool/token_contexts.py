"""Adapters on the embedding and on norms, for any host."""

import contextlib
from collections.abc import Iterator, Mapping

import torch

from moelora_plugin.adapters.shards.vectors import Vectors
from moelora_plugin.pool.derived import Derived, norm_gain
from moelora_plugin.pool.linear_context import ShardContext


@contextlib.contextmanager
def _as_rows(out: torch.Tensor, tokens: int) -> Iterator[torch.Tensor]:
    whole = out.contiguous()
    yield whole.view(tokens, -1)
    if whole is not out:
        out.copy_(whole)


class EmbeddingContext(ShardContext):
    """Changes this rank's rows, before the ranks add theirs up."""

    is_paused = False  # while the ids are not the batch's
    has_met_other_ids = False

    def add(self, ids: torch.Tensor, out: torch.Tensor) -> None:
        """A draft model may share the layer, so rows are not checked."""
        if self.is_paused:
            self.has_met_other_ids = True
            return
        if self.on_call:
            self.on_call(ids.numel())
        slots, first = self.token_slots.slots, self._slicing.shard.columns.start
        if 0 < ids.numel() <= len(slots) and (self._has_work(out) or self.needs_compiling):
            with _as_rows(out, ids.numel()) as rows:
                self.kernels.embed_tokens(
                    self._layer, slots, ids.flatten().contiguous(), first, rows
                )
            self.needs_compiling = False


class NormContext(ShardContext):
    """Scales the output of a norm that multiplies by `offset` + `module.weight`."""

    module: torch.nn.Module
    offset: float

    def scale(self, out: torch.Tensor) -> None:
        if self.on_call:
            self.on_call(len(out))
        if not (len(out) and self._has_work(out)):
            return
        self._check_rows(len(out))
        with _as_rows(out, len(out)) as rows:
            self.kernels.scale_tokens(self._layer, self.token_slots.slots, rows)

    def derive(self, slot: int, by_slice: Mapping[int, Vectors]) -> Derived:
        trained, base = by_slice[0].magnitude, self.module.get_parameter("weight").float()
        assert trained is not None
        gain = norm_gain(self.offset + trained.to(base.device), self.offset + base)
        return {0: (gain - 1, torch.zeros_like(gain))}
