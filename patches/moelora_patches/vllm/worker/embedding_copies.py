"""Compare an adapter's copy of an embedding or head with the one that is served."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from moelora_plugin.adapters.base_model import spans_vocabulary
from moelora_plugin.errors import AdapterError

_COMPARED_ROWS = 4096  # at a time
_CHECKSUMS = "_moelora_checksums"  # on a module, while its weight is given back
_PRIME = 2**31 - 1


def _own_rows(module: Any) -> torch.Tensor | None:
    """None if they are quantised."""
    held, rows = getattr(module, "weight", None), module.shard_indices
    if held is None or not held.is_floating_point() or held.itemsize < 2:
        return None
    return held[: rows.org_vocab_end_index - rows.org_vocab_start_index]


def _checksums(rows: torch.Tensor) -> Iterator[torch.Tensor]:
    """Of each row's bits, in integers, which give the same on any device."""
    for part in rows.detach().split(_COMPARED_ROWS // 8):  # little GPU memory is free
        words = part.contiguous().view(torch.int16).long()
        places = torch.arange(1, words.shape[1] + 1, device=words.device) * 48271 % _PRIME
        yield (words * (places * places % _PRIME + 1)).sum(1).cpu()


def note_sleep(model: torch.nn.Module, is_asleep: bool) -> None:
    """Just before the weights are given back, and once they are there again."""
    for module in model.modules():
        if isinstance(module, VocabParallelEmbedding):
            rows = _own_rows(module) if is_asleep else None
            setattr(module, _CHECKSUMS, None if rows is None else torch.cat([*_checksums(rows)]))


def is_copy_of(module: Any, weight: torch.Tensor) -> bool | None:
    """None if the module's is quantised."""
    if not spans_vocabulary(weight.shape, (module.org_vocab_size, module.embedding_dim)):
        return False
    if (held := _own_rows(module)) is None:
        return None
    rows = module.shard_indices
    ours = weight[rows.org_vocab_start_index : rows.org_vocab_end_index]
    held = held[: len(ours)]
    if (checksums := getattr(module, _CHECKSUMS, None)) is not None:
        if torch.equal(torch.cat([*_checksums(ours.to(held.dtype))]), checksums[: len(ours)]):
            return True
        raise AdapterError(
            "The adapter carries a whole embedding or head that is not the model's, bit for bit. "
            "The engine sleeps, and cannot tell if only rounding differs. Load it after wake_up, "
            "or, if that weight was not trained, save it with save_embedding_layers=False."
        )
    return all(
        # Within one rounding to bfloat16: the trainer may have held the model in another dtype.
        torch.allclose(theirs.to(held.device).float(), part.float(), rtol=2**-7, atol=1e-6)
        for theirs, part in zip(ours.split(_COMPARED_ROWS), held.split(_COMPARED_ROWS), strict=True)
    )
