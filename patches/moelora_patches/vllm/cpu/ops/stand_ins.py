"""Puts torch functions where vLLM looks for its compiled ops. Needs no engine."""

import torch

from moelora_patches.vllm.cpu.ops import activation_ops, batch_ops, routing_ops, sampling_ops


def install() -> None:
    # Plain attributes need no schema, and never clash with a library that defines the same op.
    for namespace, functions in (
        (torch.ops._C, activation_ops.OPS + batch_ops.OPS + sampling_ops.OPS),
        (torch.ops._moe_C, routing_ops.OPS),
    ):
        for function in functions:
            setattr(namespace, function.__name__, function)
