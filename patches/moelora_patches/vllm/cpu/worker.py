"""vLLM's GPU worker, on CPU tensors."""

# It must run before the worker's modules load.
import moelora_patches.vllm.cpu.inert_cuda  # noqa: F401

# isort: split
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil
import torch
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import worker_base
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.workspace import init_workspace_manager

from moelora_patches.vllm.cpu import experts, interpret_mode, runners, torch_mode
from moelora_patches.vllm.versions import features
from moelora_plugin.settings import CpuMode, cpu_mode

_MAX_DEFAULT_CACHE_BYTES = 4 * 2**30


class NoGpuWorker(Worker):
    def init_device(self) -> None:
        if cpu_mode() is CpuMode.TORCH:
            torch_mode.install()
        else:
            interpret_mode.install()
        experts.choose_triton()
        # Selects vLLM's torch top-k and top-p: the interpreter cannot run that kernel.
        topk_topp_sampler.HAS_TRITON = False
        # vLLM compiles some helpers even in eager mode, and tracing them takes seconds.
        torch.compiler.set_stance("force_eager")
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        init_workspace_manager(self.device)
        self.model_runner = runners.make_runner(self.vllm_config, self.device)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()

    def sleep(self, level: int = 1) -> None:
        """There is no device memory to give back."""

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Nor any to take again."""

    def determine_available_memory(self) -> int:
        """The KV cache's size: what a full batch needs, within a modest share of free memory."""
        if self.cache_config.kv_cache_memory_bytes:
            return self.cache_config.kv_cache_memory_bytes
        model, parallel = self.model_config, self.parallel_config
        heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
        token_bytes = 2 * heads * model.get_head_size() * model.dtype.itemsize
        # One block to round up to, and one that vLLM keeps for padding.
        request_bytes = (model.max_model_len + 2 * self.cache_config.block_size) * token_bytes
        wanted = min(self.scheduler_config.max_num_seqs * request_bytes, _MAX_DEFAULT_CACHE_BYTES)
        affordable = _free_memory() // (2 * parallel.world_size)
        return min(max(wanted, request_bytes), affordable)

    def compile_or_warm_up_model(self) -> Any:
        """Returns the time spent compiling."""
        runners.warm_up(self.model_runner, self.vllm_config)
        set_random_seed(self.model_config.seed)
        return worker_base.CompilationTimes(0.0, 0.0) if features.RETURNS_COMPILATION_TIMES else 0.0


def _free_memory() -> int:
    try:
        # This one knows of a container's limit.
        from vllm.utils.cpu_resource_utils import get_memory_node_info
    except ImportError:
        return psutil.virtual_memory().available
    return get_memory_node_info().available_memory
