"""DeepEP's buffer over gloo, under vLLM's own dispatcher. Importing this in a worker installs it.

As DeepEP's kernels do, it sends a row only to the ranks of its experts, and blanks the other
choices. It also shuffles the rows and pads them, as other dispatchers do.
"""

import os
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.model_executor.layers.fused_moe import all2all_utils
from worker_probes import OverHttp

_NO_EVENT = SimpleNamespace(event=None)


class Buffer:
    get_dispatch_config = get_combine_config = capture = staticmethod(lambda *_: None)

    def __init__(self, group):
        self._group, self._rank, self._ranks = group, group.rank(), group.size()

    def _from_every_rank(self, value):
        values = [None] * self._ranks
        dist.all_gather_object(values, value, self._group)
        return values

    def get_dispatch_layout(self, num_experts, **_):
        self._experts = num_experts // self._ranks
        return None, None, None, None, _NO_EVENT

    def dispatch(self, x, topk_idx, topk_weights, **_):
        assert topk_weights.dtype == torch.float32
        if os.environ.get("TEST_ROUNDS_WEIGHTS"):
            topk_weights = topk_weights.bfloat16().float()
        sent = self._from_every_rank((x, topk_idx, topk_weights))
        rows, ids, weights = map(torch.cat, zip(*sent, strict=True))
        ids = ids - self._rank * self._experts
        is_own = (ids >= 0) & (ids < self._experts)
        kept = is_own.any(1).nonzero()[:, 0]
        kept = kept[torch.randperm(len(kept))]
        received = rows[kept], ids.where(is_own, -1)[kept], weights.where(is_own, 0)[kept]
        padding = len(kept) % 3
        rows, ids, weights = (
            torch.cat([one, one.new_full((padding, one.shape[1]), value)])
            for one, value in zip(received, (7, -1, 0.3), strict=True)
        )
        counts = ids[ids >= 0].bincount(minlength=self._experts).tolist()
        return rows, ids, weights, counts, (kept, [len(one[0]) for one in sent]), _NO_EVENT

    def combine(self, x, handle, **_):
        (kept, sizes), x = handle, x.view(torch.float16)
        whole = torch.zeros((sum(sizes), x.shape[1]), dtype=torch.float32)
        whole[kept] = x[: len(kept)].float()
        dist.all_reduce(whole, group=self._group)
        return whole.split(sizes)[self._rank].to(x.dtype), None, _NO_EVENT


class OverGloo(OverHttp):
    """Named as the worker's extension, so that each worker imports this file."""


def _install():
    sys.modules["deep_ep"] = SimpleNamespace(Buffer=Buffer, Config=object, EventOverlap=object)
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht

    host = all2all_utils.DeepEPHTPrepareAndFinalize = deepep_ht.DeepEPHTPrepareAndFinalize
    finalize = host._finalize
    # It asks for bfloat16, which is too coarse to compare with PEFT.
    host._finalize = lambda own, out, x, *rest: finalize(own, out, x.view(torch.bfloat16), *rest)
    AgRsAll2AllManager.get_handle = lambda manager, _: Buffer(manager.cpu_group)


_install()
