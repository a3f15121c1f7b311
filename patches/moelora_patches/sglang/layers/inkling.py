"""Inkling's own layers. Its shared ("sink") experts run as a second layer of experts."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.topk import StandardTopKOutput

from moelora_kernels.moe.layer import Activation, LayerShape
from moelora_patches.sglang.layers.experts import Experts
from moelora_plugin import settings
from moelora_plugin.adapters.base_model import BaseModel, unknown_layer
from moelora_plugin.adapters.canonical import ExpertGeometry
from moelora_plugin.adapters.config.fields import MERGE
from moelora_plugin.adapters.config.peft_config import PeftConfig
from moelora_plugin.adapters.expert_factors import read_layer
from moelora_plugin.adapters.extras import check_config_agrees
from moelora_plugin.adapters.formats.interface import Context
from moelora_plugin.adapters.formats.projections import FUSED, PROJECTION
from moelora_plugin.adapters.formats.writers import has_inklings_rows
from moelora_plugin.adapters.loading import Adapter, read_adapter
from moelora_plugin.adapters.module_names import standard_name
from moelora_plugin.adapters.shards.expert_shard import ExpertShard
from moelora_plugin.adapters.storage.files import SavedAdapter
from moelora_plugin.adapters.tensor_keys import SavedModule, sort_tensors
from moelora_plugin.errors import AdapterError

_SINK = ".shared_experts"
_IN_SINK = re.compile(rf"(?P<sink>.+\{_SINK})(?P<rest>(?:\.[0-9]+)?\.(?P<leaf>{PROJECTION}))")
_DENSE_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def is_sink(name: str) -> bool:
    return name.endswith(_SINK)


def is_plain_sink(module: Any) -> bool:
    """In 16 bits. Otherwise it is a FusedMoE."""
    return type(module).__name__.startswith("InklingBatchDenseMLP")


class Sink(Experts):
    """Every token goes to all of them, with the router's weights."""

    has_shared_expert, _gemms, _scale = False, None, 1.0

    def __init__(self, host: Any, family: str, dtype: torch.dtype) -> None:
        self.host, (count, hidden, width) = host, host.w2_weight.shape
        rows = Activation(interleaved=not host._w13_gate_up_contiguous)
        rank, is_int8 = host.moe_tp_rank, settings.has_int8_experts()
        self.shape = LayerShape(count, count, hidden, width, dtype, rows, False, "plain", is_int8)
        self.geometry = ExpertGeometry(count, hidden, width * host.moe_tp_size, family=family)
        self.shard = ExpertShard(
            *(count, hidden, width, True),
            local_expert={expert: expert for expert in range(count)},
            columns=slice(rank * width, (rank + 1) * width),
            is_int8=is_int8,
        )

    @torch.no_grad()
    def run_on_random_rows(self, device: torch.device) -> None:
        seed, sizes = torch.Generator().manual_seed(0), (self.geometry.hidden, self.shape.top_k)
        x, scores = (torch.randn(16, size, generator=seed).to(device) for size in sizes)
        self.host(x.to(self.shape.dtype), scores.sigmoid(), use_reduce_scatter=True)

    def bind(self, context: Any) -> None:
        host, host_forward = self.host, self.host.forward
        everyone = torch.arange(self.shape.top_k, dtype=torch.int32, device=host.w2_weight.device)

        def host_core(dispatch_output: Any) -> Any:
            x, weights = dispatch_output.hidden_states, dispatch_output.topk_output.topk_weights
            return standard.StandardCombineInput(host_forward(x, weights, use_reduce_scatter=True))

        def forward(x: torch.Tensor, gammas: torch.Tensor, use_reduce_scatter: bool) -> Any:
            assert use_reduce_scatter, "the block adds up the ranks' outputs"
            routed = StandardTopKOutput(gammas, everyone.expand(len(x), -1), None)
            return host.run_moe_core(standard.StandardDispatchOutput(x, None, routed)).hidden_states

        host.run_moe_core, host.forward = host_core, forward
        super().bind(context)


def _by_expert(module: SavedModule, is_down: bool, count: int) -> SavedModule:
    """Trainers also save the sink as one wide MLP, with its experts' channels end to end."""
    a, b = module.a, module.b
    if a.ndim != 2 or b.ndim != 2 or (a.shape[1] if is_down else len(b)) % count:
        return module
    if is_down:
        return module._replace(a=a.unflatten(1, (count, -1)).transpose(0, 1), b=b[None])
    return module._replace(a=a[None], b=b.unflatten(0, (count, -1)))


class Inkling:
    """What the model needs beyond other families. Its attention is in `linears`."""

    def __init__(self, modules: Mapping[str, Any], experts: Mapping[str, Experts]) -> None:
        self._sinks = {standard_name(n): (n, e) for n, e in experts.items() if is_sink(n)}
        dense = [n for n, one in modules.items() if type(one).__name__ == "InklingDenseMLP"]
        self.fused = {f"{mlp}.{FUSED}" for mlp in dense}  # SGLang has put their gates first
        self.other_names = {
            f"{standard_name(mlp)}.{short}": f"{mlp}.{leaf}"
            for mlp in dense
            for short, leaf in _DENSE_NAMES.items()
        }
        for module in modules.values():
            if type(module).__name__ == "InklingMoE":
                module.alt_stream = None  # as in the host's LoRA, the sink follows the routed ones
            elif type(module).__name__ == "InklingAttention":
                # For exactly the usual class, it multiplies by the weight itself.
                kind = type(method := module.wo_ud.quant_method)
                method.__class__ = type(kind.__name__, (kind,), {})

    def read(self, saved: SavedAdapter, model: BaseModel) -> Adapter:
        config, rest = PeftConfig(saved.fields), dict(saved.tensors)
        keys = [key for key in rest if self._sinks and f"{_SINK}." in key and ".lora_" in key]
        own = sort_tensors({key: rest.pop(key) for key in keys})
        if keys and (own.others or own.experts or config.uses_dora or config.has_lora_bias):
            raise AdapterError(
                f"{keys[0]!r} is for Inkling's shared experts, which take only plain LoRA. {MERGE}"
            )
        if own.linears and not rest:
            check_config_agrees(own, config)
            adapter = Adapter()
        else:
            adapter = read_adapter(saved.fields, rest, model)
        by_sink = defaultdict(list)
        for module in own.linears:
            name, experts, module = self._as_experts(module, config)
            by_sink[name, experts].append(module)
        for (name, experts), modules in by_sink.items():
            context = Context(experts.geometry, config, adapter.findings)
            adapter.experts[name] = read_layer(modules, context)
        return adapter

    def _as_experts(
        self, module: SavedModule, config: PeftConfig
    ) -> tuple[str, Experts, SavedModule]:
        """As the readers of routed experts take it. Its name stays, for the config's patterns."""
        if not (match := _IN_SINK.fullmatch(module.name)) or module.is_embedding:
            raise AdapterError(
                f"{module.name!r} does not name a projection of Inkling's shared experts, as in "
                f"PEFT's target_parameters. {MERGE}"
            )
        if (sink := self._sinks.get(standard_name(match["sink"]))) is None:
            raise unknown_layer(module.name)
        if (leaf := match["leaf"]) == FUSED:
            has_inklings_rows(config, module.name)  # or the readers would take the gate as first
        if match["rest"] == f".{leaf}":
            module = _by_expert(module, leaf in ("w2", "down_proj"), sink[1].geometry.experts)
        return *sink, module._replace(local_name=f"experts{match['rest']}")
