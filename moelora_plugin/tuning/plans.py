"""Which kernel path and tiles serve a layer at each batch size.

A CUDA graph is captured before any adapter is known, so a plan depends only on what is fixed
by then: the layer, the token count and the configured rank limit.
"""

import itertools
import logging
from collections.abc import Callable
from functools import partial

import torch

from moelora_kernels.launch.precompile import precompile
from moelora_kernels.launch.tiles import FusedPlan, GemvPlan, Plan
from moelora_kernels.moe.layer import LayerShape
from moelora_plugin.registry import plugin_manager
from moelora_plugin.tuning import plan_rule
from moelora_plugin.tuning.query import Card, PlanQuery

logger = logging.getLogger("vllm.moelora")  # the host's handlers, where there is a host


class PlanTable:
    def __init__(
        self,
        shape: LayerShape,
        max_rank: int,
        max_tokens: int,
        device: torch.device,
        lacks_stages: bool = False,
        is_invariant: bool = False,
        has_gains: bool = False,
    ) -> None:
        """`lacks_stages` is for a host whose GEMMs have no stages to decorate."""
        self._rule: Callable[..., Plan] = (
            plan_rule.whole_layer_plan if lacks_stages else plan_rule.moelora_kernel_plan
        )
        card, buckets = Card.of(device), range((max_tokens - 1).bit_length() + 1)
        self._queries = [PlanQuery(shape, 1 << bucket, max_rank, card) for bucket in buckets]
        ask: Callable[..., Plan] = plugin_manager().hook.moelora_kernel_plan
        if is_invariant:  # tuned plans differ by batch size
            ask = self._rule = plan_rule.invariant_plan
        elif has_gains:
            ask = self._rule = plan_rule.gain_plan
        self._plans: list[Plan] = [ask(query=query) for query in self._queries]
        for bucket, plan in enumerate(self._plans):
            if lacks_stages and not isinstance(plan, FusedPlan | GemvPlan):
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
        """Such as "gemv to 4 tokens, fused to 8192 tokens"."""
        paths = [type(plan).__name__.removesuffix("Plan").lower() for plan in self._plans]
        runs = itertools.groupby(enumerate(paths), lambda entry: entry[1])
        return ", ".join(f"{name} to {1 << list(run)[-1][0]} tokens" for name, run in runs)
