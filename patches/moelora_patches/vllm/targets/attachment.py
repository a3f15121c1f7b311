"""What every patch module does: check all patch targets, then patch all or none."""

import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version

from moelora_patches import triton_targets
from moelora_patches.patching import Patches, PatchTarget, require
from moelora_patches.vllm.targets import (
    attributes,
    engine_targets,
    frontend_targets,
    lora_targets,
    runner_targets,
)
from moelora_patches.vllm.versions.release import present
from moelora_plugin import compat, settings
from moelora_plugin.errors import SetupError
from moelora_plugin.hookspecs import hookimpl
from moelora_plugin.registry import plugin_manager

SHARED_TARGETS = (
    *lora_targets.TARGETS,
    *runner_targets.TARGETS,
    *engine_targets.TARGETS,
    *frontend_targets.TARGETS,
    *attributes.TARGETS,
    *triton_targets.TARGETS,
)

_patches = Patches()


@hookimpl(trylast=True)
def moelora_layer_classes(host: str) -> list[type]:
    from moelora_patches.vllm.layers.experts import FusedMoE3DWithLoRA, FusedMoEWithLoRA
    from moelora_patches.vllm.layers.linear.layers import CLASSES

    return [FusedMoEWithLoRA, FusedMoE3DWithLoRA, *CLASSES] if host == "vllm" else []


def _layer_classes() -> list[type]:
    # Before the hooks, so that a host that has changed is not taken for a broken third party.
    moelora_layer_classes("vllm")
    hooks, this_module = plugin_manager(), sys.modules[__name__]
    if not hooks.is_registered(this_module):
        hooks.register(this_module)
    try:
        return [one for some in hooks.hook.moelora_layer_classes(host="vllm") for one in some]
    except Exception as error:
        raise SetupError(
            f"A moelora_layer_classes hook failed ({error!r}). Repair or uninstall its package."
        ) from error


def attach(targets: Sequence[PatchTarget], patch_experts: Callable[[Patches], None]) -> None:
    if _patches:
        return
    require(present(targets), compat.remedy("vllm"))
    classes = _layer_classes()
    names = [f"{one.__module__}.{one.__qualname__}" for one in classes]
    names += ["norms"] if settings.serves_norms(default=False) else []
    lora_targets.patch(_patches, classes, salt=" ".join([version("moelora"), *names]))
    patch_experts(_patches)
    runner_targets.patch(_patches)
    engine_targets.patch(_patches)
    frontend_targets.patch(_patches)


def detach() -> None:
    _patches.undo()
