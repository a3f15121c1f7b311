"""Which release of vLLM is installed, for code that several releases share."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from moelora_patches.patching import Patches, PatchTarget
from moelora_plugin import compat


@functools.cache
def installed() -> str:
    return compat.installed_version("vllm")


@functools.cache
def since(first: str) -> bool:
    """Whether the host is `first` or later."""
    return compat.is_since(installed(), first)


def present(targets: Iterable[PatchTarget]) -> list[PatchTarget]:
    """Those that the installed release should have."""
    return [target for target in targets if target.is_in(installed())]


def replace_present(
    patches: Patches, decorators: Mapping[PatchTarget, Callable[[Any], Any]]
) -> None:
    for target in present(decorators):
        patches.replace(target, decorators[target])
