"""The MoE layers that an engine would build for a model, from its config alone."""

from dataclasses import replace

import torch

from moelora_kernels.layer import GPT_OSS_SWIGLU, Activation, LayerShape
from moelora_plugin.errors import SetupError
from moelora_plugin.tools.config_model import ConfigModel

_TOP_K_FIELDS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "top_k_experts")


def _activation(layout: Activation) -> Activation:
    """The usual function for the layout: which one it is hardly changes the time."""
    if layout.interleaved:
        return GPT_OSS_SWIGLU
    return layout if layout.gated else replace(layout, function="relu2")


def layer_shapes(model: ConfigModel, dtype: torch.dtype, ranks: int) -> list[LayerShape]:
    """The distinct shapes on one of `ranks` tensor-parallel GPUs."""
    config = model.config.get_text_config()
    top_k = next(filter(None, (getattr(config, name, None) for name in _TOP_K_FIELDS)), None)
    if not model.geometries or not isinstance(top_k, int):
        raise SetupError(f"{model.source!r} has no routed experts to tune. Give a MoE model.")
    if getattr(model.config, "quantization_config", None):
        raise SetupError(
            f"{model.source!r} is quantised, and moelora serves only unquantised experts. "
            "Give the unquantised model."
        )
    shapes = []
    for layer in dict.fromkeys(model.geometries.values()):
        if layer.width % ranks:
            raise SetupError(
                f"Experts of width {layer.width} do not divide over {ranks} GPUs. "
                "Change --tensor-parallel-size."
            )
        width, activation = layer.width // ranks, _activation(layer.activation)
        shapes.append(LayerShape(layer.experts, top_k, layer.hidden, width, dtype, activation))
    return shapes
