"""See that CUDA graphs without our kernels have counterparts with them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from moelora_patches.vllm.layers.support import refusal


@contextlib.contextmanager
def checking_captures(context: Any, token_slots: Any) -> Iterator[None]:
    """Around the host's capture. All layers choose alike, so one `context` stands for all."""
    with_kernels: set[int] = set()
    without: set[int] = set()

    def report(rows: int) -> None:
        if torch.cuda.is_current_stream_capturing():
            has_kernels = token_slots.adapters or not context.has_graphs_without_adapters
            (with_kernels if has_kernels else without).add(rows)

    context.on_call = report
    try:
        yield
    finally:
        context.on_call = None
    if lacking := without - with_kernels:
        raise refusal(
            f"this engine's CUDA graphs, which hold no LoRA at {min(lacking)} tokens",
            "Pass --enforce-eager",
        )
