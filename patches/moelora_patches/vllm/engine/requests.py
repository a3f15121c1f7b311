"""Between the host's LoRA requests and our versions."""

import copy
import uuid
from typing import Any

from vllm.lora.request import LoRARequest

from moelora_plugin.adapters.config.fields import FOR_VLLM_FIELD
from moelora_plugin.adapters.storage.files import SavedAdapter
from moelora_plugin.errors import AdapterError
from moelora_plugin.scheduling.messages import Source
from moelora_plugin.scheduling.tensor_payload import config_fields

# RL frameworks each have a request class of their own: vLLM's, verl's and ms-swift's, Unsloth's.
_TENSOR_FIELDS = "_lora_tensors", "lora_tensors"
_CONFIG_FIELDS = "_peft_config", "peft_config", "lora_config"
_GROUP, _HTTP_GROUP = "moelora-group:", "moelora-group:http:"


class VersionRequest(LoRARequest):
    """As the scheduler and workers see an admitted request.

    Its id is the version's number. Its path, which keys the prefix cache, is the weights' digest.
    """

    key: int = 0

    @property
    def adapter_id(self) -> int:
        """What KV cache events publish: the user's id."""
        return self.key


def _first_given(request: Any, fields: tuple[str, ...]) -> Any:
    return next((one for name in fields if (one := getattr(request, name, None)) is not None), None)


def carried_tensors(request: Any) -> Any:
    """None unless the request has the adapter's tensors in place of its files."""
    return _first_given(request, _TENSOR_FIELDS)


def carried_adapter(request: Any) -> SavedAdapter | None:
    if (tensors := carried_tensors(request)) is None:
        return None
    if getattr(request, "lora_embeddings", None):
        raise AdapterError("It adds tokens (lora_embeddings). Serve a base model that has them.")
    fields = config_fields(tensors, _first_given(request, _CONFIG_FIELDS))
    return SavedAdapter({**fields, FOR_VLLM_FIELD: True}, tensors)


def reloads(request: Any) -> bool:
    return getattr(request, "load_inplace", False)  # Unsloth's class has no such field


def source_of(request: LoRARequest) -> Source:
    return Source(request.lora_name, request.lora_path, carried_adapter(request))


def new_label(is_http: bool) -> str:
    return (_HTTP_GROUP if is_http else _GROUP) + uuid.uuid4().hex


def in_group(request: LoRARequest, label: str) -> LoRARequest:
    """The label travels in a field that the engine never reads: a subclass would not cross."""
    marked = copy.copy(request)
    marked.base_model_name = label
    return marked


def group_of(request: LoRARequest) -> tuple[str | None, bool]:
    """Its label, and whether it came over HTTP."""
    label = request.base_model_name or ""
    return label if label.startswith(_GROUP) else None, label.startswith(_HTTP_GROUP)
