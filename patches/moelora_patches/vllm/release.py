"""Which release of vLLM is installed, for code that several releases share."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from moelora_patches.patching import Patches, Seam
from moelora_plugin import compat


@functools.cache
def installed() -> str:
    return compat.installed_version("vllm")


@functools.cache
def since(first: str) -> bool:
    """Whether the host is `first` or later."""
    return compat.is_since(installed(), first)


def present(seams: Iterable[Seam]) -> list[Seam]:
    """Those that the installed release should have."""
    return [seam for seam in seams if seam.is_in(installed())]


def replace_present(patches: Patches, decorators: Mapping[Seam, Callable[[Any], Any]]) -> None:
    for seam in present(decorators):
        patches.replace(seam, decorators[seam])
