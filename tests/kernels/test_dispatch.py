"""vLLM's modular kernel behind a dispatcher that drops, shuffles and pads rows, on one device."""

from dataclasses import replace

import pytest
import torch
from test_kernels import FUSED, MIXED, STAGED
from test_stages import assign, each_path, hosted

from moelora_kernels.linear.layer import WHOLE
from moelora_plugin.errors import SetupError

EXPERTS = 15  # of which this rank has the middle five
FAULTS = {
    "rounds the weights": lambda x, ids, weights: (x, ids, weights.bfloat16().float()),
    "moves the weights apart": lambda x, ids, weights: (x, ids, weights.roll(1, 0)),
    "keeps the weights": lambda x, ids, weights: (x, ids, None),
    "delivers nothing": lambda x, ids, weights: (x[:0], ids[:0], weights[:0]),
}


class Dispatched:
    def __init__(self, device, plan, mocker, fault=lambda *rows: rows, **options):
        self.case, self.layer, self.token_slots = hosted(device, plan, **options)
        from moelora_patches.vllm.layers import dispatch

        mocker.patch.object(dispatch.token_shares, "share_of", return_value=WHOLE)
        self.slots = dispatch.DispatchedSlots(self.token_slots, len(MIXED))
        self.layer.experts._lora_context.gathered = self.slots
        self._fault, host = fault, self.layer._kernel.prepare_finalize
        host.prepare, host.finalize = self._prepare, self._finalize
        local = torch.arange(EXPERTS, dtype=torch.int32, device=device) - 5
        self._expert_map = local.where((local >= 0) & (local < 5), -1)

    def _prepare(self, x, weights, ids, experts, expert_map, weight_on_input, *_, **__):
        is_own = expert_map[ids] >= 0
        kept = is_own.any(1).nonzero()[:, 0]
        self._kept = kept = kept[torch.randperm(len(kept))]
        x = x * weights.to(x.dtype) if weight_on_input else x
        arrived = x[kept], ids[kept], weights.where(is_own, 0)[kept]
        x, ids, weights = self._fault(
            *(
                torch.cat([one, one.new_full((3, one.shape[1]), padding)])
                for one, padding in zip(arrived, (torch.nan, experts, 0.3), strict=True)
            )
        )
        return x, None, None, ids, weights

    def _finalize(self, out, rows, *_):
        rows = rows[: len(self._kept)].clone()  # the host may have given both one buffer
        out.zero_()[self._kept] = rows

    def run(self, tokens):
        """The output, and the batch as this rank's experts should have seen it."""
        x, local = self.case.batch(tokens)
        assign(self.token_slots, local)
        experts = local.experts + 5 * torch.randint_like(local.experts, 3)
        local = replace(local, experts=self._expert_map[experts])
        return self.layer(x, replace(local, experts=experts), self._expert_map), x, local


@each_path
def test_each_row_meets_its_own_adapter(device, plan, mocker):
    dispatched = Dispatched(device, plan, mocker)
    for tokens in (9, 40):
        dispatched.case.check(*dispatched.run(tokens))


def test_router_weight_on_input(device, mocker):
    dispatched = Dispatched(device, FUSED, mocker, top_k=1, weight_on_input=True)
    dispatched.slots.is_checking = True
    dispatched.run(5)
    dispatched.slots.is_checking = False
    dispatched.case.check(*dispatched.run(24))


@pytest.mark.parametrize("fault", FAULTS)
def test_the_start_up_check_finds_a_dispatcher_that(device, fault, mocker):
    dispatched = Dispatched(device, STAGED, mocker, FAULTS[fault])
    dispatched.slots.is_checking = True
    with pytest.raises(SetupError, match="loses the adapters of its rows"):
        dispatched.run(9)
