"""The fields of adapter_config.json that decide what a LoRA weight means."""

import math
from collections.abc import Mapping
from typing import Any

from moelora_plugin.adapters.config.fields import bad_field, check_plain_lora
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


class PeftConfig:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        check_plain_lora(fields)
        self.fields = fields
        self.target_parameters = _names(fields, "target_parameters")
        # PEFT also lists heads that the model lacks, so only a tensor of one of these is a fault.
        self.whole_modules = [one for one in _names(fields, "modules_to_save") if one not in HEADS]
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
        self._stabilised = fields.get("use_rslora") or False
        if not isinstance(self._stabilised, bool):
            raise bad_field("use_rslora", self._stabilised, "true or false")
        self._targeted = set(self.target_parameters)

    def rank_of(self, module: str) -> int:
        return int(self._ranks.get(module, self.rank))

    def targets_parameter(self, path: str) -> bool:
        return not self._targeted.isdisjoint(dotted_suffixes(path))

    def _other_rank(self, module: str, rank: int, expected: int) -> AdapterError:
        message = (
            f"{module!r} has rank {rank}, but adapter_config.json gives it {expected}, so its "
            "scale is unknown. Use the config that was saved with these weights, and the base "
            "model that they were trained on."
        )
        if ".experts." in module and rank < expected:
            # Trainers that lower the experts' rank differ in which of the two they divide by.
            ratio = math.sqrt(rank / expected) if self._stabilised else rank / expected
            alpha, key = self._alphas.get(module, self._alpha) * ratio, '"experts[.].*"'
            message += (
                f' If the trainer lowered it for experts, add "rank_pattern": {{{key}: {rank}}} '
                "there, which scales by that rank, as NeMo Automodel does. To keep the scale of "
                f'rank {expected}, also add "alpha_pattern": {{{key}: {alpha}}}.'
            )
        return AdapterError(message)

    def scale(self, module: str, rank: int) -> float:
        """The scale of `module`, or of a parameter by its path, whose saved factors have `rank`."""
        if rank != (expected := self.rank_of(module)):
            raise self._other_rank(module, rank, expected)
        alpha = self._alphas.get(module, self._alpha)
        return alpha / (math.sqrt(rank) if self._stabilised else rank)
