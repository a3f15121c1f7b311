"""What moelora needs to know of one of vLLM's experts backends."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch

from moelora_kernels.moe.layer import Routing, WeightKind
from moelora_kernels.moe.paths import StagedPass

ATTRIBUTE = "_moelora_backend"  # of the host's class


class ExpertsBackend(ABC):
    """Holds no state. Each method gets the host's experts object, in the worker."""

    # Where LoRA attaches: the methods of the host's class that `stages.py` decorates.
    stages: ClassVar[tuple[str, ...]] = ("apply", "activation", "moe_sum")

    @abstractmethod
    def weight_kind(self, experts: Any) -> WeightKind | None:
        """What it serves. None for number formats that it does not."""

    def fault(self, experts: Any, weight_on_input: bool) -> tuple[str, str] | None:
        """A setting under which it cannot serve, and the remedy."""
        if getattr(experts, "defer_finalize", False):
            return "experts whose sum the model does itself", "Serve without expert LoRA"
        return None

    def padded_sizes(
        self, experts: Any, gate_up: torch.Tensor, down: torch.Tensor, is_gated: bool
    ) -> tuple[int, int]:
        """The hidden size and the width that the GEMMs run at, which the config may not record."""
        return down.shape[1], gate_up.shape[1] // (2 if is_gated else 1)

    def is_mxfp4(self, experts: Any) -> bool:
        return experts.quant_config.use_mxfp4_w4a16

    def groups_rows(self, experts: Any, call: dict[str, Any]) -> bool:
        """Whether the batch is faster as a `GroupedPass`, even with no adapter."""
        return False

    def routing(self, call: dict[str, Any], slots: torch.Tensor) -> Routing:
        """Its row order, from the arguments of `apply`. Row t * top_k + k is token t's choice k."""
        experts, expert_map = call["topk_ids"].to(torch.int32), call["expert_map"]
        if expert_map is not None:
            experts = torch.where(experts >= 0, expert_map[experts], -1).to(torch.int32)
        return Routing(experts.contiguous(), call["topk_weights"].float().contiguous(), slots)


class DrivenBackend(ExpertsBackend):
    """One with no LoRA in the host, and so no stages. We call its GEMMs in turn.

    `selection.py` lets the host pick it under LoRA.
    """

    stages = ("apply",)
    name: ClassVar[str]

    @abstractmethod
    def run(self, experts: Any, stages: StagedPass, call: dict[str, Any]) -> None:
        """In place of `apply`. The rows that it sums lack the router weight."""

    @abstractmethod
    def obstacle(self, config: Any) -> str | None:
        """A reason of its own for the host to pass over it, from the FusedMoEConfig."""

    def fault(self, experts: Any, weight_on_input: bool) -> tuple[str, str] | None:
        if weight_on_input:
            return f"{self.name} with the router weight on the input", "Pass --moe-backend triton"
        return super().fault(experts, weight_on_input)


def backend_of(host_class: type) -> ExpertsBackend | None:
    """Never a parent's: a subclass may run its stages in another order, or on other rows."""
    return vars(host_class).get(ATTRIBUTE)
