"""Between the host's LoRA requests and our versions."""

from vllm.lora import request as host_requests
from vllm.lora.request import LoRARequest

from moelora_patches.vllm.release import since
from moelora_plugin.adapters.files import SavedAdapter
from moelora_plugin.residency.orders import Source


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
    has_tensors = since("0.35") and isinstance(request, host_requests._TensorLoRARequest)
    tensors = SavedAdapter(request._peft_config, request._lora_tensors) if has_tensors else None
    return Source(request.lora_name, request.lora_path, tensors)
