"""The ops through which layers reach the pool. They hide every branch from torch.compile.

A graph knows a layer only by a one-element tensor, which is one of its inputs. So the graph holds
nothing of one layer, one process or one pool size, and can be shared and cached.
"""

import weakref
from dataclasses import replace
from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_reduce

from moelora_kernels.linear.layer import LinearLora, TokenGroups
from moelora_patches.vllm.layers import token_shares
from moelora_plugin.pool import linear_context

_by_handle: dict[int, "weakref.ref[Any]"] = {}


def new_handle(context: object, device: torch.device) -> torch.Tensor:
    handle = torch.zeros(1, dtype=torch.float32, device=device)
    _by_handle[handle.data_ptr()] = weakref.ref(context)
    return handle


def _context(handle: torch.Tensor) -> Any:
    return _by_handle[handle.data_ptr()]()


class LinearContext(linear_context.LinearContext):
    def __init__(self, layer: LinearLora, *others: Any) -> None:
        super().__init__(layer, *others)
        self.handle = new_handle(self, layer.arena.device)

    def _reduce(self, shrunk: torch.Tensor) -> torch.Tensor:
        return tensor_model_parallel_all_reduce(shrunk)


class SequenceParallelContext(LinearContext):
    """In an engine whose routers and shared experts get each rank's share of the batch."""

    def _groups(self, rows: int) -> TokenGroups:
        return replace(self.token_slots.groups, share=token_shares.share_of(rows, self.token_slots))


def _new_tip(handle: torch.Tensor, x: torch.Tensor) -> list[torch.Tensor]:
    return [torch.empty_like(handle)]


def _shrink(handle: torch.Tensor, x: torch.Tensor) -> list[torch.Tensor]:
    """The result's size follows the plan. So a graph sees only a view of its first element."""
    shrunk = _context(handle).begin(x)
    return _new_tip(handle, x) if shrunk is None else [shrunk.as_strided((1,), (1,))]


def _expand(handle: torch.Tensor, tip: torch.Tensor, x: torch.Tensor, out: torch.Tensor) -> None:
    _context(handle).finish(tip, x, out)


def _linear(
    handle: torch.Tensor, x: torch.Tensor, bias: torch.Tensor | None, outputs: int
) -> torch.Tensor:
    out = _context(handle).run(x, bias)
    assert (out.dtype, out.shape[-1]) == (x.dtype, outputs), "the graph expects another output"
    return out.contiguous()


def _new_output(
    handle: torch.Tensor, x: torch.Tensor, bias: torch.Tensor | None, outputs: int
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], outputs))


def _embed(handle: torch.Tensor, ids: torch.Tensor, out: torch.Tensor) -> None:
    _context(handle).add(ids, out)


def _scale(handle: torch.Tensor, out: torch.Tensor) -> None:
    _context(handle).scale(out)


def _define(schema: str, real: Any, fake: Any, tag: torch.Tag) -> None:
    name = _library.define(schema, tags=(tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moelora::{name}", fake, lib=_library)


_library = torch.library.Library("moelora", "FRAGMENT")
for _schema, _real, _fake in (
    # A list, since Inductor moves a plain result's op down to its use, and so past the GEMM.
    ("shrink(Tensor handle, Tensor x) -> Tensor[]", _shrink, _new_tip),
    # `x` is here to stay alive and unchanged until the side stream has read it.
    ("expand(Tensor handle, Tensor tip, Tensor x, Tensor(a!) out) -> ()", _expand, lambda *_: None),
    ("embed(Tensor handle, Tensor ids, Tensor(a!) out) -> ()", _embed, lambda *_: None),
    ("scale(Tensor handle, Tensor(a!) out) -> ()", _scale, lambda *_: None),
):
    # Under any other tag, Inductor writes the shrink a second x, and frees it at once.
    _define(_schema, _real, _fake, torch.Tag.flexible_layout)
# With the GEMM inside, which is the host's or ours by the size of the batch.
_LINEAR = "linear(Tensor handle, Tensor x, Tensor? bias, int outputs) -> Tensor"
_define(_LINEAR, _linear, _new_output, torch.Tag.needs_fixed_stride_order)
