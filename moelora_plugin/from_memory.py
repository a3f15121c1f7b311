"""Load adapters from a trainer's memory. Every engine process imports this, so it stays light."""

import importlib
from collections.abc import Mapping
from typing import Any

_DRIVER = "moelora_patches.vllm.frontend.from_memory"


def load_adapter(
    engine: Any, name: str, lora_int_id: int, state_dict: Mapping[str, Any], config: Any
) -> Any:
    """Load an adapter into a `vllm.LLM` or an `LLMEngine`, or replace the one with this id.

    `state_dict` and `config` are what PEFT would save; the config may be a dict. The tensors are
    copied. Returns the `LoRARequest` to generate with. If the adapter is refused, raises
    `AdapterError`, and the old one keeps serving.
    """
    from moelora_plugin.scheduling.tensor_payload import TensorPayload

    payload = TensorPayload(state_dict, config)
    return importlib.import_module(_DRIVER).load(engine, name, lora_int_id, payload)


async def load_adapter_async(
    engine: Any, name: str, lora_int_id: int, state_dict: Mapping[str, Any], config: Any
) -> Any:
    """`load_adapter` for an `AsyncLLM`. Leave the tensors unchanged until it returns."""
    from moelora_plugin.scheduling.tensor_payload import TensorPayload

    payload = TensorPayload(state_dict, config)
    return await importlib.import_module(_DRIVER).load_async(engine, name, lora_int_id, payload)
