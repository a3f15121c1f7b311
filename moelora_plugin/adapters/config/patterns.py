"""PEFT's rank_pattern and alpha_pattern: the first key that matches a dotted suffix wins."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping

import regex

from moelora_plugin.adapters.module_names import dotted_suffixes
from moelora_plugin.errors import AdapterError

MAX_SECONDS = 2.0  # for all the compiling and matching of one field
_SECONDS_FOR_A_MODULE = 2e-4  # on top, so that a large adapter is not refused for its size
_MAX_KEY_LENGTH = 10_000
_MAX_REPEATS = 10_000  # the compiler unrolls x{n}, and has no timeout
_PLAIN_NAME = regex.compile(r"(\^?)((?:\w|\\?\.)+)\$?")
_REPEAT = regex.compile(r"\{\s*([0-9]+)")


def _loosely(name: str) -> str:
    """Equal for a name and a key whose bare dot stands for an underscore."""
    return name.replace("\\", "").replace("_", ".")


class Patterns:
    def __init__(self, field: str, values: Mapping[str, float]) -> None:
        self._field, self._keys, self._values = field, list(values), list(values.values())
        self._seconds_left = MAX_SECONDS
        # Keys that name single modules come by the thousand, so they are looked up, not tried.
        self._named: dict[str, list[tuple[int, bool, str]]] = defaultdict(list)
        self._general: list[tuple[int, regex.Pattern[str]]] = []
        for index, key in enumerate(self._keys):
            if len(key) > _MAX_KEY_LENGTH:
                raise self._fault(key, "is too large a regular expression")
            plain = _PLAIN_NAME.fullmatch(key)
            if plain and any(part.isdigit() for part in _loosely(plain[2]).split(".")):
                name = plain[2].replace("\\.", "\0")  # a dot that is only a dot
                self._named[_loosely(plain[2])].append((index, bool(plain[1]), name))
            else:
                self._general.append((index, self._compile(key)))

    def _fault(self, key: str, what: str) -> AdapterError:
        return AdapterError(
            f"The {self._field} key {key[:200]!r} in adapter_config.json {what}. "
            "Name the modules plainly there."
        )

    def _charge(self, key: str, start: float) -> None:
        self._seconds_left -= time.thread_time() - start
        if self._seconds_left <= 0:
            raise self._fault(key, "takes too long to match")

    def _compile(self, key: str) -> "regex.Pattern[str]":
        repeats = (max(1, int(count[:9])) for count in _REPEAT.findall(key))
        if math.prod(repeats) > _MAX_REPEATS or "(?x" in key:
            raise self._fault(key, "is too large a regular expression")
        start = time.thread_time()
        try:
            pattern = regex.compile(rf"(?:.*\.)?(?:{key})")
        except Exception as error:  # not only regex.error: deep nesting and odd flags raise others
            raise self._fault(key, "is not a regular expression") from error
        self._charge(key, start)
        return pattern

    def _first_named(self, module: str) -> int:
        first = len(self._keys)
        for suffix in dotted_suffixes(module) if self._named else ():
            for index, is_anchored, name in self._named.get(_loosely(suffix), ()):
                agrees = all(
                    ours in (".", theirs.replace(".", "\0"))
                    for ours, theirs in zip(name, suffix, strict=False)
                )
                if agrees and (suffix == module or not is_anchored):
                    first = min(first, index)
        return first

    def get(self, module: str, default: float) -> float:
        if not self._keys:
            return default
        self._seconds_left += _SECONDS_FOR_A_MODULE
        first = self._first_named(module)
        for index, pattern in self._general:
            if index > first:
                break
            start = time.thread_time()
            try:
                is_match = pattern.fullmatch(module, timeout=self._seconds_left)
            except (TimeoutError, MemoryError):
                self._seconds_left = 0
            self._charge(self._keys[index], start)
            if is_match:
                return self._values[index]
        return self._values[first] if first < len(self._keys) else default
