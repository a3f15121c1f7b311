"""Second files of weights and second configs that known trainers write beside PEFT's."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from moelora_plugin.adapters.config.fields import SCALE_FIELD
from moelora_plugin.errors import AdapterError

KTRANSFORMERS_EXPERTS = "fused_expert_lora.safetensors"
_KTRANSFORMERS_MANIFEST = "kt_adapter_manifest.json"
_AUTOMODEL_CONFIG = "automodel_peft_config.json"
CONFIGS = (_KTRANSFORMERS_MANIFEST, _AUTOMODEL_CONFIG)

_KTRANSFORMERS_KEY = re.compile(r"layers\.([0-9]+)\.experts\.(gate|up|down)_lora_([ab])")


def from_ktransformers(
    tensors: Mapping[str, torch.Tensor], fields: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    """Its experts' factors, A [E, r, in] and B [E, out, r], under the stacked layout's names."""
    if field := next((one for one in ("use_rslora", "alpha_pattern") if fields.get(one)), None):
        raise AdapterError(
            f"KTransformers scales {KTRANSFORMERS_EXPERTS} by lora_alpha / r, and the config's "
            f"{field} says otherwise. Save all in one PEFT file, with each scale in alpha_pattern."
        )
    renamed = {}
    for key, tensor in tensors.items():
        if not (match := _KTRANSFORMERS_KEY.fullmatch(key)):
            raise AdapterError(
                f"{KTRANSFORMERS_EXPERTS} holds {key[:200]!r}, which is no factor of the experts. "
                "Save the adapter again."
            )
        module = f"base_model.model.model.layers.{match[1]}.mlp.experts.{match[2]}_proj"
        renamed[f"{module}.lora_{match[3].upper()}.weight"] = tensor
    return renamed


def check_configs(
    configs: Mapping[str, Mapping[str, Any]], fields: Mapping[str, Any], files: Collection[str]
) -> None:
    """Against the `fields` of adapter_config.json, and the `files` that were read."""
    if (manifest := configs.get(_KTRANSFORMERS_MANIFEST)) is not None:
        if KTRANSFORMERS_EXPERTS not in files:
            raise AdapterError(
                f"The folder has {_KTRANSFORMERS_MANIFEST}, but not the experts' weights, "
                f"{KTRANSFORMERS_EXPERTS}. Copy or download the adapter again, whole."
            )
        scale = {"rank": fields.get("r"), "alpha": fields.get("lora_alpha")}
        if manifest.get("lora", scale) != scale:
            raise AdapterError(
                f"{_KTRANSFORMERS_MANIFEST} gives the experts another rank or alpha than "
                "adapter_config.json. Save all in one PEFT file, with each scale in alpha_pattern."
            )


def with_other_configs(
    configs: Mapping[str, Mapping[str, Any]], fields: Mapping[str, Any]
) -> dict[str, Any]:
    """NeMo Automodel may divide the experts' rank by top-k, and say so only in its own config."""
    is_lowered = configs.get(_AUTOMODEL_CONFIG, {}).get("moe_rank_scaling")
    return {**({SCALE_FIELD: "own_rank"} if is_lowered else {}), **fields}
