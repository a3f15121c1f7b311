"""The pluggy hooks. Packages implement them in the entry-point group `moelora`.

The built-in parts register in the same way. No hook runs on the forward path.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from moelora_kernels.launch.tiles import Plan
    from moelora_plugin.adapters.formats.interface import ExpertFormat
    from moelora_plugin.tuning.query import PlanQuery

hookspec = pluggy.HookspecMarker("moelora")
hookimpl = pluggy.HookimplMarker("moelora")


@hookspec
def moelora_layer_classes(host: str) -> Sequence[type]:
    """LoRA layer classes for `host` ("vllm"), each with the host's `can_replace_layer`."""
    raise NotImplementedError


@hookspec
def moelora_adapter_formats() -> Sequence[ExpertFormat]:
    """Readers for the ways in which trainers save expert LoRA."""
    raise NotImplementedError


@hookspec(firstresult=True)
def moelora_kernel_plan(query: PlanQuery) -> Plan | None:
    """The kernel path and tiles for a layer and a batch size, or None to leave it to others."""
    raise NotImplementedError
