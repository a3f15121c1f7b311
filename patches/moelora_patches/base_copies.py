"""Compare an adapter's copy of a base tensor with the one that is served. Runs on any thread.

Both hosts give their layers the same attributes.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from moelora_plugin.adapters.base_model import spans_vocabulary
from moelora_plugin.adapters.canonical import LinearFactors
from moelora_plugin.adapters.shards.linear_shard import LinearShard

_COMPARED_ROWS = 512  # at a time, since little GPU memory is free
_MOST_VECTOR_ELEMENTS = 1 << 16
_PLAIN = "UnquantizedLinearMethod"
_PRIME = 2**31 - 1


def own_tokens(module: Any) -> range:
    rows = module.shard_indices
    return range(rows.org_vocab_start_index, rows.org_vocab_end_index)


def _own_rows(module: Any) -> torch.Tensor | None:
    """None if they are quantised."""
    held = getattr(module, "weight", None)
    if held is None or not held.is_floating_point() or held.itemsize < 2:
        return None
    return held[: len(own_tokens(module))]


def _checksums(rows: torch.Tensor) -> Iterator[torch.Tensor]:
    """Of each row's bits, in integers, which give the same on any device."""
    for part in rows.detach().split(_COMPARED_ROWS):
        words = part.contiguous().view(torch.int16).long()
        places = torch.arange(1, words.shape[1] + 1, device=words.device) * 48271 % _PRIME
        yield (words * (places * places % _PRIME + 1)).sum(1).cpu()


def are_equal(saved: torch.Tensor, held: torch.Tensor) -> bool:
    """Within one rounding to bfloat16: the trainer may have held the model in another dtype."""
    pairs = (torch.atleast_1d(one).split(_COMPARED_ROWS * 8) for one in (saved, held))
    return saved.shape == held.shape and all(
        torch.allclose(theirs.to(held.device).float(), ours.float(), rtol=2**-8, atol=1e-6)
        for theirs, ours in zip(*pairs, strict=True)
    )


class BaseCopies:
    def __init__(self) -> None:
        # While the weights are given back: embeddings' checksums by module, and vectors by id.
        self._kept: dict[Any, torch.Tensor] | None = None

    def note_sleep(self, model: torch.nn.Module, is_asleep: bool) -> None:
        """Just before the weights are given back, and once they are there again."""
        kept: dict[Any, torch.Tensor] = {}
        for module in model.modules() if is_asleep else ():
            rows = _own_rows(module) if hasattr(module, "shard_indices") else None
            if rows is not None and len(rows):
                kept[module] = torch.cat([*_checksums(rows)])
            for one in itertools.chain(module.parameters(False), module.buffers(False)):
                if one.ndim == 1 and 1 < len(one) <= _MOST_VECTOR_ELEMENTS and not one.is_meta:
                    kept[id(one)] = one.detach().to("cpu", copy=True)
        self._kept = kept if is_asleep else None

    def readable(self, held: torch.Tensor) -> torch.Tensor | None:
        return held.detach() if self._kept is None else self._kept.get(id(held))

    def is_tensor(self, module: Any, leaf: str, saved: torch.Tensor) -> bool:
        held = getattr(module, leaf, None)
        held = self.readable(held) if isinstance(held, torch.Tensor) else None
        return held is not None and are_equal(saved, held)

    def is_embedding(self, module: Any, saved: torch.Tensor) -> bool:
        """As far as this rank's tokens go."""
        is_alike = spans_vocabulary(saved.shape, (module.org_vocab_size, module.embedding_dim))
        if not is_alike or (held := _own_rows(module)) is None:
            return False
        if not len(ours := saved[own_tokens(module).start :][: len(held)]):
            return True
        if self._kept is None:
            return are_equal(ours, held[: len(ours)])
        sums = torch.cat([*_checksums(ours.to(held.dtype))])
        return torch.equal(sums, self._kept[module][: len(ours)])

    def is_linear(
        self, linear: Any, name: str, shard: LinearShard, part: str, saved: torch.Tensor
    ) -> bool:
        """`saved` is the weight of `part`, which is the layer `name` or is merged into it."""
        is_plain = type(linear.quant_method).__name__ == _PLAIN and self._kept is None
        if not is_plain or saved.ndim != 2 or saved.shape[1] != linear.input_size:
            return False
        # Its rows go where those of a B would.
        as_b = LinearFactors(saved[:0], saved, 1.0, part)
        own = replace(as_b, b=saved[:, shard.columns.start : shard.columns.stop])
        starts, held = shard.shape.starts, linear.weight
        return all(
            are_equal(rows, held[starts[index] :][: len(rows)])
            for index, (_, rows) in shard.entries(name, {part: own}).items()
        )
