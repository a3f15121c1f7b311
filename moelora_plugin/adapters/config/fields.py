"""Every field of adapter_config.json that moelora knows. Any other that is in use is refused."""

import difflib
import reprlib
from collections.abc import Mapping
from typing import Any

from moelora_plugin.errors import AdapterError

ORIENTATION_FIELD = "moelora_orientation"
PACKING_FIELD = "moelora_b_packing"
ROWS_FIELD = "moelora_gate_up_rows"
SCALE_FIELD = "moelora_expert_scale"
FOR_VLLM_FIELD = "moelora_sent_to_vllm"  # set on the config of tensors that came in a request

_READ = (
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias"),
    *("init_lora_weights", "modules_to_save", "target_parameters", "peft_version", "auto_mapping"),
    *("lora_B_layout", "unsloth_fused_expert_lora", ORIENTATION_FIELD, PACKING_FIELD, ROWS_FIELD),
    *(SCALE_FIELD, FOR_VLLM_FIELD, "use_dora", "lora_bias", "trainable_token_indices"),
)
_WITHOUT_EFFECT = (
    # They choose modules, and the tensors show the choice. PEFT saves both of two tied modules.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    "ensure_weight_tying",
    # They say how the base layer is stored or split, which A and B do not depend on.
    *("fan_in_fan_out", "megatron_config", "megatron_core", "merge_weights", "runtime_config"),
    # They act only in training. The last three are ms-swift's.
    *("inference_mode", "lora_dropout", "velora_config", "monteclora_config"),
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
    # They count only with init_lora_weights or use_qalora, and stay behind after a conversion.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    "qalora_group_size",
    # They describe the base model or the run.
    *("task_type", "base_model_name_or_path", "revision", "base_model_revision", "model_type"),
    *("_name_or_path", "_from_model_config", "transformers_version", "torch_dtype"),
    *("unsloth_training_method", "unsloth_load_in_4bit", "architectures"),
    # People's notes.
    *("_comment", "comment", "comments", "note", "notes", "remarks", "description", "author"),
    *("license", "name", "tags"),
)
_NOT_SERVED = {
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
KNOWN_FIELDS = frozenset((*_READ, *_WITHOUT_EFFECT, *_NOT_SERVED))

PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")
# By prefix, as in pissa_niter_4. ms-swift spells LoRA-GA with a hyphen.
BASE_CHANGING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga", "lora-ga")
MERGE = "Merge the adapter into its base model, and serve that."


# Exporters that build the config by hand each write their own few fields.
_BRIDGE_FIELDS = {"auto_mapping", "fan_in_fan_out", "inference_mode", "init_lora_weights"}
_AUTOMODEL_FIELDS = {"task_type", "bias", "target_modules", "target_parameters"}
# With any other field, a config is neither exporter's. It may be PEFT's with some removed.
_EXPORTED_FIELDS = {
    *_BRIDGE_FIELDS,
    *_AUTOMODEL_FIELDS,
    *("peft_type", "base_model_name_or_path", "r", "lora_alpha", "lora_dropout", "use_dora"),
    *("use_rslora", "rank_pattern", "alpha_pattern", "modules_to_save"),
    *(ORIENTATION_FIELD, PACKING_FIELD, ROWS_FIELD, SCALE_FIELD, FOR_VLLM_FIELD),
}


def is_by_bridge(fields: Mapping[str, Any]) -> bool:
    return _BRIDGE_FIELDS <= fields.keys() <= _EXPORTED_FIELDS


def is_by_automodel(fields: Mapping[str, Any]) -> bool:
    return _AUTOMODEL_FIELDS <= fields.keys() <= _EXPORTED_FIELDS - _BRIDGE_FIELDS


def bad_field(field: str, value: object, wanted: str) -> AdapterError:
    return AdapterError(
        f"adapter_config.json has {field} = {reprlib.repr(value)}; it must be {wanted}."
    )


def _check_method(fields: Mapping[str, Any]) -> None:
    if (kind := fields.get("peft_type", "LORA")) != "LORA":
        raise bad_field("peft_type", kind, "'LORA', the only kind that moelora serves")
    used = [f"{what} ({field})" for field, what in _NOT_SERVED.items() if fields.get(field)]
    if (bias := fields.get("bias") or "none") not in ("none", "all", "lora_only"):
        raise bad_field("bias", bias, "'none', 'all' or 'lora_only'")
    if used:
        raise AdapterError(
            f"The adapter uses {' and '.join(used)}, which moelora does not serve. {MERGE}"
        )


def _check_initialisation(init: object) -> None:
    name = init.lower() if isinstance(init, str) else ""
    if init in (None, True, False) or name in PLAIN_INITS:
        return
    found = f"The adapter has init_lora_weights = {reprlib.repr(init)}"
    if name.startswith(BASE_CHANGING_INITS):
        raise AdapterError(
            f"{found}, which changed the base weights before training, and the file does not hold "
            "that change. Run `moelora convert ADAPTER OUTPUT --to fused --initial FIRST`, where "
            "FIRST is the adapter as it was saved before training. Or set the field to true if you "
            "serve the changed model."
        )
    raise AdapterError(
        f"{found}, which moelora does not know. If it left the base weights as they were, set the "
        "field to true in adapter_config.json."
    )


def _check_unknown(fields: Mapping[str, Any]) -> None:
    """Null, false, zero and empty are how a config says that an option is off."""
    unknown = [str(name)[:100] for name in fields if name not in KNOWN_FIELDS and fields[name]]
    if unknown:
        close = difflib.get_close_matches(unknown[0], KNOWN_FIELDS, n=1, cutoff=0.85)
        hint = f" Is {unknown[0]!r} meant to be {close[0]!r}?" if close else ""
        raise AdapterError(
            f"adapter_config.json sets {', '.join(map(repr, unknown[:10]))}, which moelora does "
            f"not know and which may change what the weights mean.{hint} Remove what does not "
            "affect inference; otherwise merge the adapter into its base model, and serve that."
        )


def check_fields(fields: Mapping[str, Any]) -> None:
    _check_method(fields)
    _check_initialisation(fields.get("init_lora_weights"))
    _check_unknown(fields)
