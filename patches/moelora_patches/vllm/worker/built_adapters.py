"""Adapters that a framework has had vLLM read, as AReaL does. moelora reads their tensors again.

vLLM's reading cannot serve: it is for the host's own layers, and may have merged q, k and v.
"""

import functools
from typing import Any

from moelora_patches.patching import HostMethod
from moelora_plugin.adapters.config.fields import FOR_VLLM_FIELD
from moelora_plugin.adapters.storage.files import SavedAdapter
from moelora_plugin.errors import AdapterError

_FIELDS = "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"


def decorate_from_tensors(host_read: Any) -> Any:
    unbound: HostMethod = host_read.__func__

    @functools.wraps(unbound)
    def from_lora_tensors(
        kind: type, lora_model_id: int, tensors: Any, peft_helper: Any, *rest: Any, **named: Any
    ) -> Any:
        built = unbound(kind, lora_model_id, tensors, peft_helper, *rest, **named)
        fields = {name: getattr(peft_helper, name, None) for name in _FIELDS}
        built._moelora_saved = SavedAdapter(fields | {FOR_VLLM_FIELD: True}, dict(tensors))
        return built

    return classmethod(from_lora_tensors)


def as_saved(built: Any) -> SavedAdapter:
    if (saved := getattr(built, "_moelora_saved", None)) is None:
        raise AdapterError("It was put together by hand. Load it with a LoRA request.")
    return saved
