"""Who wrote a file, and so what its tensors mean where their shapes do not say.

Orientation: straight is A [E r, in] and B [out, E r]; swapped is A [E r, out] and B [in, E r].
Packing: expert e has B's columns e, e + E, ... (rank-major), or r columns from e r on (grouped).
Rows: B of a gate_up has the gate's rows first, or gate and up in turn (interleaved).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from packaging.version import InvalidVersion, Version

from moelora_plugin.adapters.canonical import ExpertGeometry
from moelora_plugin.adapters.config.fields import (
    FOR_VLLM_FIELD,
    ORIENTATION_FIELD,
    PACKING_FIELD,
    ROWS_FIELD,
    bad_field,
    is_by_automodel,
    is_by_bridge,
)
from moelora_plugin.adapters.config.peft_config import PeftConfig
from moelora_plugin.adapters.module_names import dotted_suffixes
from moelora_plugin.errors import AdapterError

_IS_SWAPPED = {"straight": False, "swapped": True}
_IS_GROUPED = {"rank_major": False, "grouped_by_expert": True}
_IS_INTERLEAVED = {"gate_first": False, "interleaved": True}
SET_ORIENTATION = (
    f'set "{ORIENTATION_FIELD}" in adapter_config.json: "straight" if lora_A takes the '
    "projection's input, as from current PEFT on transformers 5 (but for Llama 4), or else "
    '"swapped"'
)
_SET_PACKING = (
    f'set "{PACKING_FIELD}" in adapter_config.json: "rank_major" as PEFT packs it, or '
    '"grouped_by_expert" as Megatron-Bridge 0.5 and 0.6 and older Unsloth do'
)

# Unsloth's own loader regroups an unmarked file on exactly these.
_UNSLOTH_GROUPED = (
    *("deepseek_v3", "ernie4_5_moe", "ernie4_5_vl_moe", "gemma4", "glm4_moe", "glm4_moe_lite"),
    *("gpt_oss", "lfm2_moe", "mixtral", "qwen3_5_moe", "qwen3_moe", "qwen3_next", "qwen3_vl_moe"),
)
_FIELDS_SINCE_PEFT_0_18 = {"peft_version", "alora_invocation_tokens", "arrow_config"}


@dataclass(frozen=True)
class Verdict:
    value: bool
    evidence: str


def _choice(field: str, value: object, meanings: Mapping[str, bool]) -> Verdict:
    if not isinstance(value, str) or value not in meanings:
        raise bad_field(field, value, " or ".join(map(repr, meanings)))
    return Verdict(meanings[value], f"the config has {field} = {value!r}")


def _declared(
    fields: Mapping[str, Any], field: str, meanings: Mapping[str, bool]
) -> Verdict | None:
    return None if fields.get(field) is None else _choice(field, fields[field], meanings)


def _peft_version(fields: Mapping[str, Any]) -> Version | None:
    """PEFT 0.17 records none, but writes a field that exporters do not."""
    try:
        return Version(str(fields["peft_version"]).partition("@")[0][:100])
    except (KeyError, InvalidVersion):
        is_older = "megatron_core" in fields and _FIELDS_SINCE_PEFT_0_18.isdisjoint(fields)
        return Version("0.17") if is_older else None


def _by_peft(fields: Mapping[str, Any]) -> str | None:
    """The evidence that PEFT wrote the config, if it did."""
    if version := _peft_version(fields):
        return f"PEFT {version} wrote the config"
    return "PEFT wrote the config" if "megatron_core" in fields else None


def peft_swaps(family: str, version: Version) -> bool | None:
    """It follows from how transformers stores the experts, which changed for Qwen3-VL."""
    if family.startswith("qwen3_vl"):
        return None
    if family.startswith("llama4"):  # [E, in, out], with no flag that says so
        return version >= Version("0.19.1")
    if family.startswith("gpt_oss"):  # [E, in, out], flagged in transformers 5
        return Version("0.19") <= version < Version("0.19.1")
    return version < Version("0.19.1")


def declared_orientation(config: PeftConfig) -> Verdict | None:
    """Whether the user says that the file is swapped."""
    return _declared(config.fields, ORIENTATION_FIELD, _IS_SWAPPED)


def versioned_orientation(config: PeftConfig, family: str) -> Verdict | None:
    """Whether the PEFT that the config names would have swapped."""
    version = _peft_version(config.fields)
    if version is None or (is_swapped := peft_swaps(family, version)) is None:
        return None
    # PEFT now reads a flag that transformers 4 does not set, and no field names that release.
    is_by_peft = "megatron_core" in config.fields  # and not by `moelora convert`
    if family.startswith("gpt_oss") and version >= Version("0.19") and is_by_peft:
        return None
    # A build from between two releases may act as either.
    if version.is_devrelease and Version("0.18") < version < Version("0.19.1"):
        following = Version("0.19" if version < Version("0.19") else "0.19.1")
        if peft_swaps(family, following) != is_swapped:
            return None
    return Verdict(is_swapped, f"PEFT {version} saves this model's experts in that orientation")


def _mapping(fields: Mapping[str, Any], field: str) -> Mapping[str, Any]:
    return value if isinstance(value := fields.get(field), Mapping) else {}


def _unsloth_marker(holder: Mapping[str, Any], path: str) -> Verdict | None:
    details = _mapping(holder, "unsloth_fused_expert_lora")
    if (rows := details.get("lora_A_layout")) not in (None, "grouped_by_expert"):
        raise bad_field("unsloth_fused_expert_lora.lora_A_layout", rows, "'grouped_by_expert'")
    entries = _mapping(details, "parameters")
    for place in (*(_mapping(entries, name) for name in dotted_suffixes(path)), holder, details):
        if marker := _declared(place, "lora_B_layout", _IS_GROUPED):
            return marker
    if holder.get("unsloth_fused_expert_lora"):
        raise AdapterError(f"Unsloth's markers leave {path!r} out. To load it, {_SET_PACKING}.")
    return None


def _unmarked_unsloth(config: PeftConfig, family: str, path: str) -> Verdict:
    version = _peft_version(config.fields)
    # Unsloth's own experts need transformers 5, and that needs PEFT 0.18.
    is_too_old = version is not None and version < Version("0.18")
    is_listed = family.removesuffix("_text") in _UNSLOTH_GROUPED
    if is_too_old or not is_listed or not config.target_parameters:
        raise AdapterError(
            f"{path!r} comes from an Unsloth that did not record how it packed lora_B, and "
            f"here it may be either way. To load it, {_SET_PACKING}."
        )
    return Verdict(True, "Unsloth left no marker, and reads such a file as grouped on this family")


def packing(config: PeftConfig, family: str, path: str, is_swapped: bool) -> Verdict:
    """Whether B is grouped, for the parameter at `path`."""
    fields, origin = config.fields, _mapping(config.fields, "auto_mapping")
    if declared := _declared(fields, PACKING_FIELD, _IS_GROUPED):
        return declared
    if marker := _unsloth_marker(fields, path) or _unsloth_marker(origin, path):
        return marker
    is_for_vllm = fields.get(FOR_VLLM_FIELD)
    if origin.get("unsloth_fixed") and not is_for_vllm:
        return _unmarked_unsloth(config, family, path)
    if evidence := _by_peft(fields):
        return Verdict(False, evidence)
    if is_by_bridge(fields):
        habit = "groups B when it swaps" if is_swapped else "packs as PEFT when it does not swap"
        return Verdict(is_swapped, f"Megatron-Bridge wrote the config, and {habit}")
    if is_by_automodel(fields):
        return Verdict(False, "NeMo Automodel wrote the config")
    if is_for_vllm:
        return Verdict(False, "a framework sent it to vLLM, which reads B as PEFT does")
    raise AdapterError(
        f"The experts in lora_B of {path!r} can be packed in two ways of the same shape, and "
        f"adapter_config.json does not show which trainer wrote it. To load it, {_SET_PACKING}."
    )


def fused_rows(config: PeftConfig, geometry: ExpertGeometry, is_swapped: bool) -> Verdict | None:
    """Whether the writer of a fused file interleaves gate and up, if the config shows it."""
    fields, as_the_model = config.fields, geometry.activation.interleaved
    if _by_peft(fields):
        return Verdict(as_the_model, "PEFT keeps the model's order of gate and up")
    # Without target_parameters, another tool flattened what some release of Bridge streamed.
    if is_by_bridge(fields) and config.target_parameters:
        if is_swapped:
            return Verdict(False, "Megatron-Bridge 0.5 and 0.6 put the gate's rows first")
        return Verdict(as_the_model, "Megatron-Bridge 0.8 keeps the model's order of gate and up")
    return None


def gate_up_rows(
    config: PeftConfig, geometry: ExpertGeometry, name: str, known: Verdict | None
) -> Verdict | None:
    """Whether B of the gate_up `name` is interleaved. None if every writer puts the gate first."""
    if declared := _declared(config.fields, ROWS_FIELD, _IS_INTERLEAVED):
        return declared
    if not geometry.activation.interleaved:
        return None
    if known is None:
        raise AdapterError(
            f"{name!r} holds gate and up in one lora_B, and does not show the order of its rows, "
            f'in which trainers differ for this model. To load it, set "{ROWS_FIELD}" in '
            'adapter_config.json: "gate_first" for ms-swift\'s Megatron export and Megatron-Bridge '
            'up to 0.6, or "interleaved" for the model\'s own order, as from Megatron-Bridge 0.8.'
        )
    return known


def has_inklings_rows(config: PeftConfig, name: str) -> bool:
    """Whether B of a gate_up outside its routed experts is interleaved, as its checkpoint is."""
    if declared := _declared(config.fields, ROWS_FIELD, _IS_INTERLEAVED):
        return declared.value
    if name.endswith(".w13_dn"):  # the checkpoint's own name
        return True
    raise AdapterError(
        f"{name!r} holds gate and up in one lora_B, and does not show the order of its rows. "
        f'To load it, set "{ROWS_FIELD}" in adapter_config.json: "gate_first" if it was made '
        "for SGLang's own LoRA, or \"interleaved\" if for vLLM's."
    )
