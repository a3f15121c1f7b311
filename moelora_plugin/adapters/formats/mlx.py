"""MLX-LM's adapters: its own config, transposed factors, and a scale in place of alpha."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from moelora_plugin.adapters.config.fields import bad_field
from moelora_plugin.errors import AdapterError

_FACTOR = re.compile(r"(.+)\.(lora_a|lora_b|m)")
_SUFFIXES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
_EXPERTS = re.compile(r"(?:\.experts)?\.switch_(?:mlp|glu)\.")
_UNGATED = {".experts.fc1": ".experts.up_proj", ".experts.fc2": ".experts.down_proj"}


def has_written(fields: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> bool:
    return "lora_parameters" in fields and "r" not in fields


def _fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The others are the run's arguments, which MLX-LM's own loader does not read."""
    if (kind := fields.get("fine_tune_type", "lora")) not in ("lora", "dora"):
        raise bad_field("fine_tune_type", kind, "'lora' or 'dora'")
    lora = fields["lora_parameters"]
    rank, scale = (lora.get("rank"), lora.get("scale")) if isinstance(lora, dict) else (None, None)
    if type(rank) is not int or not isinstance(scale, int | float):
        raise bad_field("lora_parameters", lora, 'a map with a "rank" and a "scale"')
    settings = {"r": rank, "lora_alpha": scale * rank, "use_dora": kind == "dora"}
    return settings | {"base_model_name_or_path": fields.get("model")}


def as_peft(
    fields: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Experts come as A [E, r, in] and B [E, out, r]; other layers as [in, r] and [r, out]."""
    peft_fields, renamed = _fields(fields), {}
    for key, tensor in tensors.items():
        if not (match := _FACTOR.fullmatch(key)):
            raise AdapterError(f"{key[:200]!r} is no LoRA factor. Merge it with mlx_lm.fuse.")
        module = _EXPERTS.sub(".experts.", match[1])
        for theirs, ours in _UNGATED.items():
            module = module.replace(theirs, ours)
        name = f"base_model.model.{module}.{_SUFFIXES[match[2]]}"
        renamed[name] = tensor.T if tensor.ndim == 2 else tensor
    return peft_fields, renamed
