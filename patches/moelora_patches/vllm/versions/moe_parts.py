"""Where each release keeps the parts of a MoE layer."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from torch import nn
from vllm.model_executor.layers import fused_moe

from moelora_patches.vllm.versions.release import since

MoELayer: type = fused_moe.MoERunner if since("0.24") else fused_moe.FusedMoE


def routed(layer: Any) -> Any:
    """The module that has the experts' weights."""
    return layer.routed_experts if since("0.24") else layer


def kernel(layer: Any) -> Any:
    """Before 0.24, there may be none until a LoRA layer has wrapped `layer`."""
    name = "moe_kernel" if since("0.17") else "moe_mk" if since("0.16") else "fused_experts"
    return getattr(routed(layer).quant_method, name, None)


def _runner(layer: Any) -> Any:
    return layer if since("0.24") else getattr(layer, "runner", layer)


def unpadded_sizes(config: Any) -> tuple[int, int]:
    """The hidden size, and a rank's width. Before 0.19, only quantised experts are padded."""
    if since("0.19"):
        return config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded
    return config.hidden_dim, config.intermediate_size_per_partition


def activation_settings(experts: Any) -> Any:
    """The `clamp_limit`, `alpha` and `beta` that the backend applies."""
    if since("0.28"):
        return experts.activation_config
    config = experts.quant_config
    alpha, beta = (config.gemm1_alpha, config.gemm1_beta) if since("0.24") else (None, None)
    return SimpleNamespace(
        clamp_limit=config.gemm1_clamp_limit if since("0.22") else None,
        alpha=1.0 if alpha is None else alpha,
        beta=beta or 0.0,
    )


def beside_two_expert_sets(model: nn.Module) -> list[str]:
    """The children of blocks that share a batch out between sets of experts, by each token's kind.

    ERNIE-4.5-VL does so only once an image comes, so no warm-up shows it.
    """
    return [
        f"{name}.{child}"
        for name, block in model.named_modules()
        if sum(isinstance(one, MoELayer) for one in block.children()) > 1
        for child, _ in block.named_children()
    ]


def second_names(model: nn.Module) -> set[str]:
    """Under which MoE layers hold modules, such as routers, that also hang outside them."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = tuple(f"{name}." for name, module in modules.items() if isinstance(module, MoELayer))
    outside = {module for name, module in modules.items() if not name.startswith(layers)}
    return {name for name, one in modules.items() if name.startswith(layers) and one in outside}


def call_wrappers(block: nn.Module, layer: Any, wrappers: Iterable[Any]) -> None:
    """A MoE block keeps second references to routers and gates, which would skip their LoRA."""
    by_base = {id(wrapper.base_layer): wrapper for wrapper in wrappers}
    for holder in (*block.modules(), _runner(layer)):
        for name, value in (vars(holder) | getattr(holder, "_modules", {})).items():
            if by_base.get(id(value), holder) is not holder:
                setattr(holder, name, by_base[id(value)])
                # The runner would pass the shared experts' output too, which no wrapper takes.
                by_base[id(value)].accumulates_residual = False
