"""Methods added to vLLM's worker, which the benchmark runs in another process."""

import contextlib
import inspect
import os
import pickle
from typing import Any

import torch
from vllm.lora.layers import BaseLayerWithLoRA

from moelora_patches.patching import HostMethod, Patches, PatchTarget
from moelora_patches.vllm.drivers.bench import random_weights
from moelora_patches.vllm.targets.lora_targets import ATTENTION_BUILDERS
from moelora_patches.vllm.worker import attention_splits
from moelora_plugin.commands.bench.weights import random_model

_MOE_KERNEL = PatchTarget(
    "vllm.model_executor.layers.fused_moe.modular_kernel:FusedMoEKernel.apply"
)
_ROUTING_KERNEL = PatchTarget(f"{_MOE_KERNEL.path}_monolithic")  # GPT-OSS's, without LoRA
_DISPATCH = PatchTarget("vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager.dispatch")
_loading, _watching = contextlib.ExitStack(), Patches()
_shared: list[torch.Tensor] = []
_shares_met: list[float] = []
_backends: set[str] = set()


def _counting_experts(host_apply: HostMethod) -> HostMethod:
    def apply(kernel: Any, *arguments: Any, **options: Any) -> Any:
        call = inspect.signature(host_apply).bind(kernel, *arguments, **options).arguments
        if (chosen := call.get("topk_ids")) is None:
            top_k = kernel.fused_experts.moe_config.experts_per_token
            chosen = call["router_logits"].topk(top_k).indices
        _shares_met.append(len(chosen[chosen >= 0].unique()) / call["w1"].shape[0])
        _backends.add(type(kernel.fused_experts).__name__)
        return host_apply(kernel, *arguments, **options)

    return apply


def _without_graphs(host_dispatch: HostMethod) -> HostMethod:
    """A replay would not call `_counting_experts`."""

    def dispatch(manager: Any, *arguments: Any, **options: Any) -> Any:
        had_graphs, manager._graphs_captured = manager._graphs_captured, False
        eager = host_dispatch(manager, *arguments, **options)
        manager._graphs_captured = had_graphs
        return eager

    return dispatch


class Extension:
    shared_handles: bytes | None = None  # of the experts' weights; a forked worker inherits them

    def init_worker_extension(self) -> None:
        """vLLM calls it before the model loads."""
        # The base and stock get all that belongs to moelora's graphs.
        Patches().replace(ATTENTION_BUILDERS, attention_splits.decorate_builders)
        _shared.extend(pickle.loads(self.shared_handles) if self.shared_handles else ())
        _loading.enter_context(random_weights.drawn_while_loading(_shared))

    def finish_random_weights(self: Any) -> None:
        _loading.close()
        random_model.set_norms_and_embeddings(self.get_model())

    def has_moelora_layers(self: Any) -> bool:
        modules = self.get_model().modules()
        return any(type(one).__module__.startswith("moelora_patches") for one in modules)

    def state(self: Any) -> dict[str, Any]:
        return {
            "process": os.getpid(),
            "has_moelora_layers": self.has_moelora_layers(),
            "gpu_bytes": random_model.gpu_bytes(self.get_model(), _shared),
            "backend": ", ".join(sorted(_backends)),
        }

    def wait_for_gpu(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    def watch_routing(self) -> None:
        _watching.replace(_MOE_KERNEL, _counting_experts)
        _watching.replace(_ROUTING_KERNEL, _counting_experts)
        _watching.replace(_DISPATCH, _without_graphs)

    def experts_met(self) -> dict[str, float]:
        """The least share, of any layer's experts, that a step has met since `watch_routing`."""
        _watching.undo()
        return {"share": min(_shares_met)}

    def stock_slot_bytes(self: Any) -> int:
        """By storage, since the experts' layers also list views of their buffers."""
        storages = {
            buffer.untyped_storage().data_ptr(): buffer.untyped_storage().nbytes()
            for layer in self.get_model().modules()
            if isinstance(layer, BaseLayerWithLoRA)
            for name, buffers in vars(layer).items()
            if name.endswith("_stacked")
            for buffer in ([buffers] if isinstance(buffers, torch.Tensor) else buffers)
        }
        return sum(storages.values())
