"""Keep the LoRA state through a level-2 sleep, in which vLLM before 0.33 discards it."""

from collections.abc import Iterator
from typing import Any

import torch

from moelora_patches.patching import Patches
from moelora_patches.vllm.targets.check_targets import WORKER, manager_of

_OWNERS = ("moelora_", "vllm.lora.")


def _tensors(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    """All that the LoRA classes hold, and nothing of the base model."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield from [] if isinstance(value, torch.nn.Parameter) else [value]
    elif isinstance(value, dict | list | tuple):
        for one in value.values() if isinstance(value, dict) else value:
            yield from _tensors(one, seen)
    elif type(value).__module__.startswith(_OWNERS):
        yield from _tensors(getattr(value, "__dict__", None), seen)


def device_memory(manager: Any) -> list[torch.Tensor]:
    """As bytes, with each allocation once."""
    held = [one for one in _tensors(manager, set()) if one.device.type == manager.device.type]
    storages = {one.untyped_storage().data_ptr(): one.untyped_storage() for one in held}
    empty = {"dtype": torch.uint8, "device": manager.device}
    return [torch.empty(0, **empty).set_(storage) for storage in storages.values()]


def _sleep(wrapper: Any, level: int = 1) -> None:
    manager = manager_of(wrapper)
    if level == 2 and manager is not None and not vars(wrapper).get("_moelora_saved"):
        if manager.device.type == "cuda":
            torch.cuda.synchronize()  # for a copy to the pool on its own stream
        wrapper._moelora_saved = [(one, one.to("cpu", copy=True)) for one in device_memory(manager)]
    wrapper.worker.sleep(level)


def _wake_up(wrapper: Any, tags: list[str] | None = None) -> None:
    wrapper.worker.wake_up(tags)
    if tags is None or "weights" in tags:
        for memory, saved in vars(wrapper).pop("_moelora_saved", ()):
            memory.copy_(saved)


def patch(patches: Patches) -> None:
    patches.add(WORKER, "sleep", _sleep)
    patches.add(WORKER, "wake_up", _wake_up)
