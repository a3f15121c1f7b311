"""Compare an adapter's copy of an embedding or head with the one that is served."""

from typing import Any

import torch

_COMPARED_ROWS = 4096  # at a time


def is_copy_of(module: Any, weight: torch.Tensor) -> bool | None:
    if weight.shape != (module.org_vocab_size, module.embedding_dim):
        return False
    held, rows = getattr(module, "weight", None), module.shard_indices
    if held is None or not held.is_floating_point() or held.itemsize < 2:
        return None
    ours = weight[rows.org_vocab_start_index : rows.org_vocab_end_index]
    return all(
        # Within one rounding to bfloat16: the trainer may have held the model in another dtype.
        torch.allclose(theirs.to(held.device).float(), part.float(), rtol=2**-7, atol=1e-6)
        for theirs, part in zip(
            ours.split(_COMPARED_ROWS), held[: len(ours)].split(_COMPARED_ROWS), strict=True
        )
    )
