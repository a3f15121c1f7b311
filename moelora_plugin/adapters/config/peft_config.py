"""The fields of adapter_config.json that decide what a LoRA weight means."""

import math
from collections.abc import Mapping
from typing import Any

from moelora_plugin.adapters.config.fields import (
    SCALE_FIELD,
    bad_field,
    check_fields,
    is_by_bridge,
)
from moelora_plugin.adapters.config.patterns import Patterns
from moelora_plugin.adapters.module_names import dotted_suffixes
from moelora_plugin.errors import AdapterError

HEADS = ("classifier", "score")  # the whole modules that hosts serve beside LoRA
_MAX_NUMBER = 1e30  # well within float32, which holds the scale


def _number(field: str, value: Any, *, is_rank: bool) -> float:
    is_number = type(value) in (int, float) and abs(value) < _MAX_NUMBER
    if not is_number or (is_rank and (value < 1 or value % 1)):
        raise bad_field(field, value, "a positive integer" if is_rank else "a number")
    return value


def _patterns(fields: Mapping[str, Any], field: str, *, is_rank: bool) -> Patterns:
    values = fields.get(field) or {}
    if not isinstance(values, Mapping):
        raise bad_field(field, values, "a map from module patterns to numbers")
    for key, value in values.items():
        _number(f"{field}[{key[:200]!r}]", value, is_rank=is_rank)
    return Patterns(field, values)


def _names(fields: Mapping[str, Any], field: str) -> list[str]:
    names = fields.get(field) or []
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list | set | tuple) or not all(isinstance(n, str) for n in names):
        raise bad_field(field, names, "a list of names")
    return list(names)


def _flag(fields: Mapping[str, Any], field: str) -> bool:
    if not isinstance(value := fields.get(field) or False, bool):
        raise bad_field(field, value, "true or false")
    return value


def _trained_tokens(fields: Mapping[str, Any]) -> Mapping[str, list[int]]:
    """By the end of a module's name. A bare list is the embedding's, and has the empty name."""
    given = fields.get("trainable_token_indices") or {}
    lists = given if isinstance(given, Mapping) else {"": given}
    for ids in lists.values():
        are_ids = isinstance(ids, list) and all(type(n) is int and 0 <= n < 2**31 for n in ids)
        if not are_ids or len(set(ids)) < len(ids):
            raise bad_field("trainable_token_indices", given, "a list of token ids, each once")
    return lists


class PeftConfig:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        check_fields(fields)
        self.fields = fields
        self.target_parameters = _names(fields, "target_parameters")
        self.whole_modules = tuple(_names(fields, "modules_to_save"))
        self.uses_dora, self.has_lora_bias = _flag(fields, "use_dora"), _flag(fields, "lora_bias")
        self.trained_tokens = _trained_tokens(fields)
        self.rank = int(_number("r", fields.get("r"), is_rank=True))
        self._alpha = _number("lora_alpha", fields.get("lora_alpha"), is_rank=False)
        self._ranks = _patterns(fields, "rank_pattern", is_rank=True)
        self._alphas = _patterns(fields, "alpha_pattern", is_rank=False)
        if not self._alpha and not any((fields.get("alpha_pattern") or {}).values()):
            raise AdapterError(
                "adapter_config.json has lora_alpha = 0, so the adapter would change nothing. "
                "verl's model merger writes that when it has lost the trained value. "
                'Set "lora_alpha" to the value that it was trained with.'
            )
        self._stabilised = _flag(fields, "use_rslora")
        self._expert_scale = fields.get(SCALE_FIELD)
        if self._expert_scale not in (None, "own_rank", "config_rank"):
            raise bad_field(SCALE_FIELD, self._expert_scale, "'own_rank' or 'config_rank'")
        self._targeted = set(self.target_parameters)

    def rank_of(self, module: str) -> int:
        return int(self._ranks.get(module, self.rank))

    def targets_parameter(self, path: str) -> bool:
        return not self._targeted.isdisjoint(dotted_suffixes(path))

    def _divisor(self, module: str, rank: int) -> int:
        """The rank that scales `module`. Trainers that lower the experts' rank differ in it."""
        if rank == (expected := self.rank_of(module)):
            return rank
        is_lowered = ".experts." in module and rank < expected
        if is_lowered and self._expert_scale:
            return rank if self._expert_scale == "own_rank" else expected
        # Megatron-Bridge records a lowered rank. SkyRL drops that, and scales B to make up for it.
        is_by_skyrl = is_by_bridge(self.fields) and not self.fields.get("rank_pattern")
        if is_lowered and is_by_skyrl and expected % rank == 0:
            return expected
        remedy = (
            f' If the trainer lowered it for experts, set "{SCALE_FIELD}" there: "own_rank" to '
            f'divide lora_alpha by {rank}, or "config_rank" to divide it by {expected}.'
        )
        raise AdapterError(
            f"{module!r} has rank {rank}, but adapter_config.json gives it {expected}, so its "
            "scale is unknown. Use the config that was saved with these weights, and the base "
            f"model that they were trained on.{remedy if is_lowered else ''}"
        )

    def scale(self, module: str, rank: int) -> float:
        """The scale of `module`, or of a parameter by its path, whose saved factors have `rank`."""
        alpha, divisor = self._alphas.get(module, self._alpha), self._divisor(module, rank)
        return alpha / (math.sqrt(divisor) if self._stabilised else divisor)
