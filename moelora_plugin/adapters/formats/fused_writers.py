"""Who wrote a fused file, and so what its tensors mean where their shapes do not say.

Orientation: straight is A [E r, in] and B [out, E r]; swapped is A [E r, out] and B [in, E r].
Packing: expert e has B's columns e, e + E, ... (rank-major), or r columns from e r on (grouped).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from packaging.version import InvalidVersion, Version

from moelora_plugin.adapters.peft_config import PeftConfig, bad_field
from moelora_plugin.adapters.spelling import dotted_suffixes
from moelora_plugin.errors import AdapterError

ORIENTATION_FIELD, PACKING_FIELD = "moelora_orientation", "moelora_b_packing"
_IS_SWAPPED = {"straight": False, "swapped": True}
_IS_GROUPED = {"rank_major": False, "grouped_by_expert": True}
SET_ORIENTATION = f'set "{ORIENTATION_FIELD}" to "straight" or "swapped" in adapter_config.json'
SET_PACKING = f'set "{PACKING_FIELD}" to "rank_major" or "grouped_by_expert" in adapter_config.json'

# The families whose experts Unsloth is known to have run, and trained, in its own code.
_UNSLOTH_GROUPED = ("qwen3", "glm4_moe", "deepseek_v3", "gemma4")


@dataclass(frozen=True)
class Verdict:
    value: bool
    evidence: str
    is_guess: bool = False


def _choice(field: str, value: object, meanings: Mapping[str, bool]) -> Verdict:
    if not isinstance(value, str) or value not in meanings:
        raise bad_field(field, value, " or ".join(map(repr, meanings)))
    return Verdict(meanings[value], f"the config has {field} = {value!r}")


def _peft_version(fields: Mapping[str, Any]) -> Version | None:
    """PEFT 0.17 records none, but writes a field that exporters do not."""
    try:
        return Version(str(fields["peft_version"]).partition("@")[0][:100])
    except (KeyError, InvalidVersion):
        return Version("0.17") if "megatron_core" in fields else None


def _looks_like_bridge(fields: Mapping[str, Any]) -> bool:
    boilerplate = {"auto_mapping", "fan_in_fan_out", "inference_mode", "init_lora_weights"}
    return _peft_version(fields) is None and boilerplate <= fields.keys()


def peft_swaps(family: str, version: Version) -> bool | None:
    """It follows from how transformers stores the experts, which changed for Qwen3-VL."""
    if family.startswith("qwen3_vl"):
        return None
    if family.startswith("llama4"):  # [E, in, out], with no flag that says so
        return version >= Version("0.19.1")
    if family.startswith("gpt_oss"):  # [E, in, out], flagged
        return Version("0.19") <= version < Version("0.19.1")
    return version < Version("0.19.1")


def declared_orientation(config: PeftConfig) -> Verdict | None:
    """Whether the user says that the file is swapped."""
    value = config.fields.get(ORIENTATION_FIELD)
    return None if value is None else _choice(ORIENTATION_FIELD, value, _IS_SWAPPED)


def versioned_orientation(config: PeftConfig, family: str) -> Verdict | None:
    """Whether the PEFT that the config names would have swapped."""
    version = _peft_version(config.fields)
    if version is None or (is_swapped := peft_swaps(family, version)) is None:
        return None
    return Verdict(is_swapped, f"PEFT {version} saves this model's experts in that orientation")


def _unsloth_marker(fields: Mapping[str, Any], path: str) -> Verdict | None:
    details = fields.get("unsloth_fused_expert_lora")
    entries = details.get("parameters") if isinstance(details, dict) else None
    suffixes = dotted_suffixes(path)
    for entry in map(entries.get, suffixes) if isinstance(entries, dict) else ():
        if isinstance(entry, dict) and entry.get("lora_B_layout") is not None:
            field = f"unsloth_fused_expert_lora.parameters[...{suffixes[-1]}].lora_B_layout"
            return _choice(field, entry["lora_B_layout"], _IS_GROUPED)
    if fields.get("lora_B_layout") is not None:
        return _choice("lora_B_layout", fields["lora_B_layout"], _IS_GROUPED)
    if entries:
        raise AdapterError(f"Unsloth's markers leave {path!r} out. To load it, {SET_PACKING}.")
    return None


def packing(config: PeftConfig, family: str, path: str, is_swapped: bool) -> Verdict:
    """Whether B is grouped, for the parameter at `path`."""
    fields = config.fields
    if fields.get(PACKING_FIELD) is not None:
        return _choice(PACKING_FIELD, fields[PACKING_FIELD], _IS_GROUPED)
    if marker := _unsloth_marker(fields, path):
        return marker
    origin = fields.get("auto_mapping")
    if isinstance(origin, dict) and origin.get("unsloth_fixed"):
        if not family.startswith(_UNSLOTH_GROUPED):
            raise AdapterError(
                f"{path!r} comes from an Unsloth that did not record how it packed lora_B, and "
                f"for this model it may be either way. To load it, {SET_PACKING}."
            )
        return Verdict(True, "it comes from an Unsloth that left no packing marker", is_guess=True)
    if version := _peft_version(fields):
        return Verdict(False, f"PEFT {version} wrote the config")
    if _looks_like_bridge(fields):
        release = "0.5 and 0.6, which swap" if is_swapped else "0.8, which does not swap"
        evidence = f"the config looks like that of Megatron-Bridge {release} A and B"
        return Verdict(is_swapped, evidence, is_guess=True)
    return Verdict(False, "nothing says who wrote it, and PEFT packs it so", is_guess=True)
