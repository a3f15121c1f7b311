"""torchtune's own names, in which it saves Llama 4's adapters. Other models get PEFT's."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from moelora_plugin.errors import AdapterError

_LAYER = r"decoder\.layers\.([0-9]+)\."
_LINEAR = re.compile(rf"(?:{_LAYER}|decoder\.)(.+)\.lora_([ab])\.weight")
_EXPERTS = re.compile(rf"{_LAYER}mlp\.experts\.lora_(gate|up|down)_([ab])")
_MLP = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
# Its Llama 4 keeps the checkpoint's order of rows in q and k, unlike its other models.
_MODULES = {
    **{f"attn.{one}_proj": f"self_attn.{one}_proj" for one in "qkv"},
    "attn.output_proj": "self_attn.o_proj",
    "mlp.router.gate": "feed_forward.router",
    **{f"mlp.{theirs}": f"feed_forward.{ours}" for theirs, ours in _MLP.items()},
    **{f"mlp.shared_expert.{k}": f"feed_forward.shared_expert.{v}" for k, v in _MLP.items()},
}


def has_written(fields: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> bool:
    first = next(iter(tensors), "")
    return bool(_LINEAR.fullmatch(first) or _EXPERTS.fullmatch(first))


def _renamed(key: str, tensor: torch.Tensor) -> tuple[str, str, torch.Tensor]:
    """The module, which factor, and the factor. Experts come as [E, in, r] and [E, r, out]."""
    if (match := _EXPERTS.fullmatch(key)) and tensor.ndim == 3:
        layer, projection, side = match.groups()
        return f"model.layers.{layer}.feed_forward.experts.{projection}_proj", side, tensor.mT
    if match := _LINEAR.fullmatch(key):
        layer, module, side = match.groups()
        if layer and module in _MODULES:
            return f"model.layers.{layer}.{_MODULES[module]}", side, tensor
        if not layer and module == "output":
            return "lm_head", side, tensor
    raise AdapterError(
        f"{key[:200]!r} is no LoRA factor of torchtune's Llama 4 decoder. Serve the merged "
        "checkpoint that torchtune saves."
    )


def as_peft(
    fields: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    renamed = {}
    for key, tensor in tensors.items():
        module, side, factor = _renamed(key, tensor)
        renamed[f"base_model.model.{module}.lora_{side.upper()}.weight"] = factor
    return dict(fields), renamed
