"""The fields of adapter_config.json that decide what a LoRA weight means."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

from moelora_plugin.adapters.patterns import Patterns
from moelora_plugin.adapters.spelling import dotted_suffixes
from moelora_plugin.errors import AdapterError

HEADS = ("classifier", "score")  # the whole modules that hosts serve beside LoRA
_MAX_NUMBER = 1e30  # well within float32, which holds the scale
_MERGE = "Merge the adapter into its base model, and serve that."
_NOT_PLAIN_LORA = {
    "use_dora": "DoRA",
    "lora_bias": "biases on lora_B",
    "trainable_token_indices": "trained embedding rows",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
# The others (PiSSA, OLoRA, CorDA, LoftQ...) make PEFT change the base weights as it loads.
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")


def bad_field(field: str, value: object, wanted: str) -> AdapterError:
    return AdapterError(
        f"adapter_config.json has {field} = {reprlib.repr(value)}; it must be {wanted}."
    )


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


def _refuse_other_methods(fields: Mapping[str, Any]) -> None:
    if (kind := fields.get("peft_type", "LORA")) != "LORA":
        raise bad_field("peft_type", kind, "'LORA', the only kind that moelora serves")
    used = [f"{what} ({field})" for field, what in _NOT_PLAIN_LORA.items() if fields.get(field)]
    if (fields.get("bias") or "none") != "none":
        used.append(f"trained biases (bias = {reprlib.repr(fields['bias'])})")
    if used:
        raise AdapterError(
            f"The adapter uses {' and '.join(used)}, and moelora serves plain LoRA. {_MERGE}"
        )
    init = fields.get("init_lora_weights")
    if isinstance(init, str) and init.lower() not in _PLAIN_INITS:
        raise AdapterError(
            f"The adapter has init_lora_weights = {reprlib.repr(init)}, so it belongs to a changed "
            "base model. Save it with PEFT's path_initial_model_for_weight_conversion, or set the "
            "field to true if you serve that changed model."
        )


class PeftConfig:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        _refuse_other_methods(fields)
        self.fields = fields
        self.target_parameters = _names(fields, "target_parameters")
        # PEFT also lists heads that the model lacks, so only a tensor of one of these is a fault.
        self.whole_modules = [one for one in _names(fields, "modules_to_save") if one not in HEADS]
        self.rank = int(_number("r", fields.get("r"), is_rank=True))
        self._alpha = _number("lora_alpha", fields.get("lora_alpha"), is_rank=False)
        self._ranks = _patterns(fields, "rank_pattern", is_rank=True)
        self._alphas = _patterns(fields, "alpha_pattern", is_rank=False)
        self._stabilised = fields.get("use_rslora") or False
        if not isinstance(self._stabilised, bool):
            raise bad_field("use_rslora", self._stabilised, "true or false")
        self._targeted = set(self.target_parameters)

    def rank_of(self, module: str) -> int:
        return int(self._ranks.get(module, self.rank))

    def targets_parameter(self, path: str) -> bool:
        return not self._targeted.isdisjoint(dotted_suffixes(path))

    def scale(self, module: str, rank: int) -> float:
        """The scale of `module`, or of a parameter by its path, whose saved factors have `rank`."""
        if rank != (expected := self.rank_of(module)):
            raise AdapterError(
                f"{module!r} has rank {rank}, but adapter_config.json gives it {expected}, so its "
                "scale is unknown. Use the config that was saved with these weights, and the base "
                "model that they were trained on."
            )
        alpha = self._alphas.get(module, self._alpha)
        return alpha / (math.sqrt(rank) if self._stabilised else rank)
