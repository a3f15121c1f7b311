"""What the engine asks of an adapter beyond its shapes, known here without importing it."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from moelora_plugin.adapters.base_model import is_router, unknown_layer
from moelora_plugin.adapters.canonical import ExpertGeometry, LinearFactors
from moelora_plugin.adapters.config.peft_config import HEADS
from moelora_plugin.adapters.loading import Adapter
from moelora_plugin.adapters.module_names import standard_name
from moelora_plugin.adapters.ranks import check_ranks
from moelora_plugin.adapters.shards.classifier_shard import fold_classifiers
from moelora_plugin.adapters.shards.expert_shard import ExpertShard
from moelora_plugin.adapters.shards.linear_shard import LinearShard
from moelora_plugin.adapters.shards.packing import pack
from moelora_plugin.commands.arguments import DEFAULT_LORA_RANK, LORA_RANKS
from moelora_plugin.commands.config_model import ConfigModel
from moelora_plugin.compat import sweep_result
from moelora_plugin.errors import AdapterError
from moelora_plugin.settings import EXPERT_DORA, NORMS, has_int8_experts


@dataclass(frozen=True)
class RankFlags:
    max_lora_rank: int = DEFAULT_LORA_RANK
    max_expert_lora_rank: int | None = None

    def check(self, adapter: Adapter) -> None:
        check_ranks(adapter, self.max_lora_rank, self.max_expert_lora_rank)

    def raised_for(self, adapter: Adapter) -> "RankFlags":
        """The lowest flags from these up that admit `adapter`, or else the highest."""
        own = self.max_expert_lora_rank
        if own is not None:
            own = max([own, *(one.rank for layer in adapter.experts.values() for one in layer)])
        for rank in LORA_RANKS:
            if rank >= max(self.max_lora_rank, own or 1):
                with contextlib.suppress(AdapterError):
                    RankFlags(rank, own).check(adapter)
                    return RankFlags(rank, own)
        return RankFlags(LORA_RANKS[-1], own and min(own, LORA_RANKS[-1]))


def needs_tower_flag(adapter: Adapter) -> bool:
    return any(not standard_name(name) and name not in HEADS for name in adapter.linears)


def needed_variables(adapter: Adapter) -> list[str]:
    weights = (one.extras.weight for one in adapter.linears.values())
    needs = {
        NORMS: any(one is not None and one.ndim == 1 for one in weights),
        EXPERT_DORA: any(one.magnitudes for layer in adapter.experts.values() for one in layer),
    }
    return [f"{name}=1" for name, is_needed in needs.items() if is_needed]


def is_classifier(adapter: Adapter) -> bool:
    return bool(adapter.heads) or any(name in HEADS for name in adapter.linears)


def needed_flags(adapter: Adapter, given: RankFlags, model: ConfigModel | None) -> list[str]:
    """Those of `vllm serve` under which every weight is applied."""
    ranks, flags = given.raised_for(adapter), ["--enable-lora"]
    if ranks.max_lora_rank != DEFAULT_LORA_RANK:
        flags.append(f"--max-lora-rank {ranks.max_lora_rank}")
    if ranks.max_expert_lora_rank is not None:
        flags.append(f"--max-expert-lora-rank {ranks.max_expert_lora_rank}")
    if model and needs_tower_flag(adapter):
        flags.append("--enable-tower-connector-lora")
    if adapter.heads and not (model and hasattr(model.skeleton, "score")):
        flags.append("--convert classify")
    return flags


def check_layers(adapter: Adapter, model: ConfigModel) -> None:
    """Refuses layers that transformers has, and on which the engine puts no LoRA."""
    is_ungated = any(not geometry.activation.gated for geometry in model.geometries.values())
    for name, factors in adapter.linears.items():
        if is_ungated and name.endswith("mixer.gate"):
            raise unknown_layer(factors.source)
    hidden = model.config.get_text_config().hidden_size
    for name, head in adapter.heads.items():
        if name.endswith(".weight") and (head.ndim != 2 or head.shape[1] != hidden):
            raise AdapterError(
                f"{name!r} has shape {tuple(head.shape)}, but this model's hidden size is "
                f"{hidden}. Serve the model that it was trained on."
            )


def _has_vocabulary(name: str) -> bool:
    return standard_name(name) in ("embed_tokens", "lm_head")


def doubts(adapter: Adapter, model: ConfigModel) -> list[str]:
    """What only a running engine can settle."""
    found = []
    swept = sweep_result.load().get(model.family)
    if not swept or not any(run.named("right") for run in swept.runs.values()):
        found.append(f"Whether vLLM serves LoRA on {model.family} models is not known here.")
    if getattr(model.config, "quantization_config", None):
        found.append("The model is quantised. The engine serves most such formats, but not all.")
    if any(name.endswith(".kv_b_proj") for name in adapter.linears):
        found.append("Some models and attention backends take no LoRA on kv_b_proj.")
    copies = [f"{name}.{leaf}" for name, leaf in adapter.copies if not _has_vocabulary(name)]
    if copies:
        more = f" and {len(copies) - 1} more" if copies[1:] else ""
        found.append(f"It may load only if its {copies[0]!r}{more} equal the base model's.")
    if is_classifier(adapter):
        found.append("A classifier head loads only if the engine's own has as many labels.")
    return found


def _whole_shard(name: str, factors: LinearFactors, dtype: torch.dtype) -> LinearShard:
    inputs, outputs = factors.a.shape[1], len(factors.b)
    tokens = range(inputs if factors.is_embedding else outputs) if _has_vocabulary(name) else None
    shard = LinearShard.whole(inputs, outputs, dtype)
    return replace(shard, takes_weight=is_router(name, outputs), tokens=tokens)


def gpu_bytes(
    adapter: Adapter, geometries: Mapping[str, ExpertGeometry], dtype: torch.dtype
) -> dict[str, int]:
    """Converts the values as the engine does, and so refuses NaN and overflow as it does."""
    pooled = {
        name: _whole_shard(name, one, dtype)
        for name, one in adapter.linears.items()
        if name not in HEADS
    }
    factors = {name: one for name, one in adapter.linears.items() if name not in pooled}
    linears = pack({}, pooled, dtype, linears=adapter.linears).nbytes
    heads = fold_classifiers(adapter.heads, factors, dtype)
    linears += sum(head.rows.nbytes for head in heads.values())
    shards = {
        name: replace(ExpertShard.whole(geometries[name]), is_int8=has_int8_experts())
        for name in adapter.experts
    }
    return {"experts": pack(adapter.experts, shards, dtype).nbytes, "dense": linears}
