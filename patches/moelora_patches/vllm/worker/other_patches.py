"""Find patches of vLLM's LoRA loading, which would do nothing, since moelora reads for itself."""

import inspect
from collections.abc import Iterator
from typing import Any

from vllm.lora import lora_model, peft_helper, worker_manager

from moelora_plugin.errors import SetupError

# Theirs only add loading from tensors, or accept more names. moelora does both.
_KNOWN = ("vllm", "moelora_patches", "verl", "swift", "unsloth_zoo", "prime_rl")


def _module_of(value: Any) -> str:
    """Where it was written, which `functools.wraps` does not hide."""
    function = getattr(value, "__func__", value)
    if inspect.isfunction(function):
        return function.__globals__.get("__name__", "")
    return (value if inspect.isclass(value) else type(value)).__module__


def _bypassed() -> Iterator[tuple[str, Any]]:
    manager = worker_manager.LRUCacheWorkerLoRAManager
    for owner, names in (
        (manager, ("_load_adapter", "add_adapter", "_apply_adapters")),
        (lora_model.LoRAModel, ("from_local_checkpoint", "from_lora_tensors")),
        (peft_helper.PEFTHelper, ("from_local_dir", "from_dict")),
    ):
        yield from ((f"{owner.__name__}.{name}", getattr(owner, name)) for name in names)


def require_known(name: str, value: Any) -> None:
    if (module := _module_of(value)).partition(".")[0] not in _KNOWN:
        raise SetupError(
            f"{module} has replaced vLLM's {name}, which moelora does not call, so that patch "
            "would do nothing. Remove it, or set MOELORA=0 to use vLLM's own LoRA."
        )


def check_loading() -> None:
    """At start and before each read, since frameworks also patch a running engine."""
    for name, value in _bypassed():
        require_known(name, value)
        require_known(name, inspect.unwrap(value))  # which may lie under a patch of ours
