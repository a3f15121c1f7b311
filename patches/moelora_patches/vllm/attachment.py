"""What every era's patch module does: check all seams, then patch all or none."""

import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version

from moelora_patches.patching import Patches, Seam, require
from moelora_patches.vllm import lora_seams, prompt_head_seams, scheduling_seams, serving_seams
from moelora_patches.vllm.release import present
from moelora_plugin import compat
from moelora_plugin.errors import SetupError
from moelora_plugin.hookspecs import hookimpl
from moelora_plugin.registry import plugin_manager

SHARED_SEAMS = (
    *lora_seams.SEAMS,
    *prompt_head_seams.SEAMS,
    *scheduling_seams.SEAMS,
    *serving_seams.SEAMS,
)

_patches = Patches()


@hookimpl(trylast=True)
def moelora_layer_classes(host: str) -> list[type]:
    from moelora_patches.vllm import dense_layers
    from moelora_patches.vllm.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA

    return [FusedMoEWithLoRA, FusedMoE3DWithLoRA, *dense_layers.CLASSES] if host == "vllm" else []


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


def attach(seams: Sequence[Seam], patch_experts: Callable[[Patches], None]) -> None:
    if _patches:
        return
    require(present(seams), compat.remedy("vllm"))
    classes = _layer_classes()
    names = [f"{one.__module__}.{one.__qualname__}" for one in classes]
    lora_seams.patch(_patches, classes, salt=" ".join([version("moelora"), *names]))
    patch_experts(_patches)
    prompt_head_seams.patch(_patches)
    scheduling_seams.patch(_patches)
    serving_seams.patch(_patches)


def detach() -> None:
    _patches.undo()
