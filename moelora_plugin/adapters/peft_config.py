"""The fields of adapter_config.json that decide what a LoRA weight means."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from packaging.version import InvalidVersion, Version

from moelora_plugin.errors import AdapterError


def _is_rank(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def _is_alpha(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _bad_field(field: str, value: object, wanted: str) -> AdapterError:
    return AdapterError(f"adapter_config.json has {field} = {value!r}; it must be {wanted}.")


def _number(field: str, value: Any, *, is_rank: bool) -> float:
    if not (_is_rank if is_rank else _is_alpha)(value):
        raise _bad_field(field, value, "a positive integer" if is_rank else "a number")
    return value


@dataclass(frozen=True)
class _Setting:
    """A default, and overrides whose key matches a dotted suffix of the module's name."""

    default: float
    overrides: list[tuple[re.Pattern[str], float]]

    @classmethod
    def parse(cls, fields: Mapping[str, Any], name: str, pattern_name: str) -> "_Setting":
        is_rank = name == "r"
        patterns = fields.get(pattern_name) or {}
        if not isinstance(patterns, Mapping):
            raise _bad_field(pattern_name, patterns, "a map from module patterns to numbers")
        overrides = []
        for key, value in patterns.items():
            try:
                pattern = re.compile(rf"(?:.*\.)?(?:{key})")
            except re.error as error:
                raise _bad_field(f"a {pattern_name} key", key, "a regular expression") from error
            overrides.append((pattern, _number(f"{pattern_name}[{key!r}]", value, is_rank=is_rank)))
        return cls(_number(name, fields.get(name), is_rank=is_rank), overrides)

    def __getitem__(self, module: str) -> float:
        return next((v for pattern, v in self.overrides if pattern.fullmatch(module)), self.default)


class PeftConfig:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        if (kind := fields.get("peft_type", "LORA")) != "LORA":
            raise _bad_field("peft_type", kind, "'LORA', the only kind that moelora serves")
        self.fields = fields
        self._ranks = _Setting.parse(fields, "r", "rank_pattern")
        self._alphas = _Setting.parse(fields, "lora_alpha", "alpha_pattern")
        self._stabilised = fields.get("use_rslora") or False
        if not isinstance(self._stabilised, bool):
            raise _bad_field("use_rslora", self._stabilised, "true or false")

    def scale(self, module: str, rank: int) -> float:
        """The scale of `module`, whose saved factors have `rank`."""
        if rank != self._ranks[module]:
            raise AdapterError(
                f"{module!r} has rank {rank}, but adapter_config.json gives it "
                f"{self._ranks[module]}, so its scale is unknown. Use the config that was saved "
                "with these weights, and the base model that they were trained on."
            )
        return self._alphas[module] / (math.sqrt(rank) if self._stabilised else rank)

    @property
    def peft_version(self) -> Version | None:
        try:
            return Version(str(self.fields.get("peft_version")).partition("@")[0])
        except InvalidVersion:
            return None

    @property
    def target_parameters(self) -> list[str]:
        names = self.fields.get("target_parameters") or []
        return [str(name) for name in names] if isinstance(names, list) else [str(names)]
