"""Which kernel path and tiles serve a layer at each batch size.

A CUDA graph is captured before any adapter is known, so a plan depends only on what is fixed
by then: the layer, the token count and the configured rank limit.
"""

import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import triton

from moelora_kernels.layer import LayerShape
from moelora_kernels.precompile import precompile
from moelora_kernels.tiles import FusedPlan, Plan
from moelora_plugin.registry import plugin_manager

logger = logging.getLogger("vllm.moelora")  # the host's handlers, where there is a host
_GLUON_RELEASES = ("3.6.", "3.7.", "3.8.")  # of Triton; Gluon's interface is not stable


@dataclass(frozen=True)
class Card:
    shared_bytes: int  # for one program
    has_tma: bool
    name: str = ""
    has_persistent_gemm: bool = False

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":
            # So that the interpreter runs what a GPU would.
            return replace(H100, name="interpreter", has_persistent_gemm=False)
        card = torch.cuda.get_device_properties(device)
        shared_bytes = getattr(card, "shared_memory_per_block_optin", card.shared_memory_per_block)
        has_tma = card.major >= 9 and torch.version.hip is None
        is_known = triton.__version__.startswith(_GLUON_RELEASES)
        return cls(shared_bytes, has_tma, card.name, has_tma and card.major == 9 and is_known)


H100 = Card(shared_bytes=227 * 1024, has_tma=True, has_persistent_gemm=True)


@dataclass(frozen=True)
class PlanQuery:
    shape: LayerShape
    tokens: int  # a power of two: the plan serves batches above half of it, up to it
    max_rank: int
    card: Card

    @property
    def pairs(self) -> int:
        return self.tokens * self.shape.top_k

    @property
    def may_sort(self) -> bool:
        """Whether the kernels on sorted rows, which use tensor cores, take the dtype."""
        return self.shape.dtype in (torch.bfloat16, torch.float16)

    @property
    def may_fuse(self) -> bool:
        return self.may_sort and self.shape.weights != "packed"

    @property
    def may_persist(self) -> bool:
        shape = self.shape
        depth = {"plain": 64, "fp8_block": 128}.get(shape.weights)
        fits = depth is not None and math.gcd(shape.hidden, shape.width) % depth == 0
        return self.card.has_persistent_gemm and shape.activation.gated and fits

    @property
    def may_use_tma(self) -> bool:
        """TMA needs rows of whole 16 bytes."""
        elements = 16 if self.shape.is_fp8 else 8
        return self.card.has_tma and math.gcd(self.shape.hidden, self.shape.width) % elements == 0


class PlanTable:
    def __init__(
        self,
        shape: LayerShape,
        max_rank: int,
        max_tokens: int,
        device: torch.device,
        only_fused: bool = False,
    ) -> None:
        """`only_fused` is for a host whose GEMMs have no stages to decorate."""
        from moelora_plugin import plan_rule

        self._rule = plan_rule.fused_plan if only_fused else plan_rule.moelora_kernel_plan
        card, buckets = Card.of(device), range((max_tokens - 1).bit_length() + 1)
        self._queries = [PlanQuery(shape, 1 << bucket, max_rank, card) for bucket in buckets]
        ask = plugin_manager().hook.moelora_kernel_plan
        self._plans: list[Plan] = [ask(query=query) for query in self._queries]
        for bucket, plan in enumerate(self._plans):
            if only_fused and not isinstance(plan, FusedPlan):
                self._plans[bucket] = self._rule(self._queries[bucket])

    def compile(self, compile_plan: Callable[[Plan], None]) -> None:
        """A tuned plan that does not build, as under another Triton, gives way to the rule's."""
        precompile(partial(compile_plan, plan) for plan in self.distinct())
        for plan in self.distinct():
            try:
                compile_plan(plan)
            except Exception as error:
                users = [bucket for bucket, one in enumerate(self._plans) if one == plan]
                if any(self._rule(self._queries[bucket]) == plan for bucket in users):
                    raise
                logger.warning(
                    "A tuned plan of moelora's does not build here (%r), so its untuned one "
                    "serves. Run `moelora tune` again.",
                    str(error)[:200],
                )
                for bucket in users:
                    self._plans[bucket] = self._rule(self._queries[bucket])
                    compile_plan(self._plans[bucket])

    def __getitem__(self, tokens: int) -> Plan:
        return self._plans[min((tokens - 1).bit_length(), len(self._plans) - 1)]

    def distinct(self) -> list[Plan]:
        return list(dict.fromkeys(self._plans))

    def describe(self) -> str:
        """Such as "staged to 32 tokens, fused to 8192 tokens"."""
        paths = [type(plan).__name__.removesuffix("Plan").lower() for plan in self._plans]
        runs = itertools.groupby(enumerate(paths), lambda entry: entry[1])
        return ", ".join(f"{name} to {1 << list(run)[-1][0]} tokens" for name, run in runs)
