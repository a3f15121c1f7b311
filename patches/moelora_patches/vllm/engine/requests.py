"""Between the host's LoRA requests and our versions."""

import copy
import uuid

from vllm.lora import request as host_requests
from vllm.lora.request import LoRARequest

from moelora_patches.vllm.versions import features
from moelora_plugin.adapters.storage.files import SavedAdapter
from moelora_plugin.scheduling.messages import Source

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


def source_of(request: LoRARequest) -> Source:
    has_tensors = features.HAS_TENSOR_REQUESTS and isinstance(
        request, host_requests._TensorLoRARequest
    )
    tensors = SavedAdapter(request._peft_config, request._lora_tensors) if has_tensors else None
    return Source(request.lora_name, request.lora_path, tensors)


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
