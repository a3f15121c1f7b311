"""The MoE layers that an engine would build for a model, from its config alone."""

from dataclasses import replace

import torch

from moelora_kernels.moe.layer import GPT_OSS_SWIGLU, Activation, LayerShape, WeightKind
from moelora_plugin.commands.config_model import ConfigModel
from moelora_plugin.errors import SetupError

_TOP_K_FIELDS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "top_k_experts")


def _activation(layout: Activation) -> Activation:
    """The usual function for the layout: which one it is hardly changes the time."""
    if layout.interleaved:
        return GPT_OSS_SWIGLU
    return layout if layout.gated else replace(layout, function="relu2")


def _weight_kind(model: ConfigModel, is_fp8: bool) -> WeightKind:
    config = getattr(model.config, "quantization_config", None)
    if not config:
        return "fp8" if is_fp8 else "plain"
    if isinstance(config, dict) and (is_fp8 or config.get("quant_method") == "fp8"):
        return "fp8_block" if config.get("weight_block_size") else "fp8"
    raise SetupError(
        f"{model.source!r} is quantised in a way that cannot be tuned; it serves untuned. "
        "If its experts and their inputs are FP8, pass --quantization fp8."
    )


def layer_shapes(
    model: ConfigModel, dtype: torch.dtype, ranks: int, is_fp8: bool = False
) -> list[LayerShape]:
    """The distinct shapes on one of `ranks` tensor-parallel GPUs."""
    config = model.config.get_text_config()
    top_k = next(filter(None, (getattr(config, name, None) for name in _TOP_K_FIELDS)), None)
    if not model.geometries or not isinstance(top_k, int):
        raise SetupError(f"{model.source!r} has no routed experts to tune. Give a MoE model.")
    weights = _weight_kind(model, is_fp8)
    shapes = []
    for layer in dict.fromkeys(model.geometries.values()):
        if layer.width % ranks:
            raise SetupError(
                f"Experts of width {layer.width} do not divide over {ranks} GPUs. "
                "Change --tensor-parallel-size."
            )
        width, activation = layer.width // ranks, _activation(layer.activation)
        if weights == "fp8_block" and (width % 128 or layer.hidden % 128):
            raise SetupError(
                f"Experts of {layer.hidden} by {width} are no whole blocks of 128, and cannot be "
                "tuned. Lower --tensor-parallel-size, or serve them untuned."
            )
        sizes = layer.experts, top_k, layer.hidden, width
        shapes.append(LayerShape(*sizes, dtype, activation, weights=weights))
    return shapes
