"""The check that adapters were applied: an engine that skipped them would be fast too."""

from collections.abc import Iterator


def effect_faults(ours: float, stock: float | None) -> Iterator[str]:
    """Each is the mean change in a prompt's logprobs. `stock` is None if stock did not run."""
    if stock is not None:
        if not (stock > 0 and 0.5 < ours / stock < 2):
            yield f"an adapter moves logprobs by {ours}, but by {stock} under stock"
    elif not ours > 0:
        yield f"an adapter moves logprobs by {ours}"
