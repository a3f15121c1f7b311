"""SGLang's own MoE LoRA layers, given what its manager and its backend would give them."""

import itertools
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.lora.backend.base_backend import BaseLoRABackend
from sglang.srt.lora.layers import FusedMoEWithLoRA
from sglang.srt.lora.workspace import LoraWorkspace
from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode
from sglang.srt.runtime_context import get_flags

from moelora_kernels.moe.layer import Routing
from moelora_patches.sglang.drivers import bare_layer
from moelora_plugin.adapters.canonical import Factors, stacked
from moelora_plugin.errors import SetupError

Layer = Callable[[torch.Tensor, Routing], torch.Tensor]


def _pooled(adapter: list[Factors], slots: int, rank: int) -> list[torch.Tensor]:
    """As SGLang's memory pool holds them: gate above up, padded to `rank`, scale inside B."""
    pad = torch.nn.functional.pad
    gate_a, up_a, down_a = (pad(stacked(one.a), (0, 0, 0, rank - one.rank)) for one in adapter)
    gate_b, up_b, down_b = (
        pad(stacked(one.b) * one.scale, (0, rank - one.rank)) for one in adapter
    )
    matrices = torch.cat([gate_a, up_a], 1), torch.cat([gate_b, up_b], 1), down_a, down_b
    return [one.repeat(slots, 1, 1, 1) for one in matrices]


class LoraTriton:
    """`--moe-runner-backend lora_triton`. Its engine picks a plan by phase, so both are timed."""

    runner = "lora_triton"

    def __init__(
        self, experts: Any, adapter: list[Factors], slots: int, rank: int, max_tokens: int
    ) -> None:
        self._backend = backend = BaseLoRABackend(slots, experts.w2_weight.device)
        backend.name, backend.lora_workspace = "triton_v2", LoraWorkspace()
        try:
            with get_flags().moe.override(runner_backend=MoeRunnerBackend(self.runner)):
                self._layer = FusedMoEWithLoRA(experts, backend, max_lora_rank=rank)
        except NotImplementedError as error:
            raise SetupError(
                f"{self.runner} does not run here ({error}) Try --peer triton."
            ) from None
        self._layer.set_lora_info(*_pooled(adapter, slots, rank))
        for is_prefill in (False, True):
            self._layer.reserve_lora_stage_slab(
                is_prefill=is_prefill, max_tokens=max_tokens, max_loras=slots
            )
        self.plans: dict[str, Layer] = {
            "decode": partial(self._run, False),
            "prefill": partial(self._run, True),
        }

    def assign(self, token_slots: torch.Tensor) -> None:
        self._backend.batch_info = SimpleNamespace(
            token_slots=token_slots, num_tokens=len(token_slots), use_graph_workspace=True
        )

    def _run(self, is_prefill: bool, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        self._backend.batch_info.is_prefill = is_prefill
        return bare_layer.run(self._layer, x, routing)


class LoraCuteDsl(LoraTriton):
    runner = "lora_cutedsl"


class Triton:
    """SGLang's default: LoRA kernels between the GEMMs of its Triton runner."""

    def __init__(
        self, experts: Any, adapter: list[Factors], slots: int, rank: int, max_tokens: int
    ) -> None:
        self._backend = backend = BaseLoRABackend(slots, experts.w2_weight.device)
        backend.name, self._rank = "csgmv", rank
        self._layer = FusedMoEWithLoRA(experts, backend, max_lora_rank=rank)
        self._layer.set_lora_info(*_pooled(adapter, slots, rank))
        dtype = experts.w2_weight.dtype
        backend.init_cuda_graph_moe_buffers(max_tokens, slots, dtype, self._layer)
        self.plans: dict[str, Layer] = {"default": self._run}

    def assign(self, token_slots: torch.Tensor) -> None:
        """Each run of tokens with one adapter is a request."""
        used, lengths = zip(
            *((slot, len(list(run))) for slot, run in itertools.groupby(token_slots.tolist())),
            strict=True,
        )
        slots, new = range(self._backend.max_device_loras), token_slots.new_tensor
        self._backend.batch_info = SimpleNamespace(
            lora_ranks=new([self._rank] * len(slots)),
            has_active_lora=True,
            moe_lora_info=SimpleNamespace(
                seg_indptr=new([0, *itertools.accumulate(lengths)]),
                req_to_lora=new(used),
                adapter_enabled=new([int(slot in used) for slot in slots]),
                token_lora_mapping=token_slots,
            ),
        )

    def _run(self, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        with model_capture_mode():  # or it sorts small batches on the CPU
            return bare_layer.run(self._layer, x, routing)


PEERS: dict[str, type[LoraTriton | Triton]] = {
    "lora_triton": LoraTriton,
    "lora_cutedsl": LoraCuteDsl,
    "triton": Triton,
}
