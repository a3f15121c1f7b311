"""SGLang's own prefill graph runner on the CPU, over a stand-in for `torch.cuda.CUDAGraph`.

As in a CUDA graph, a replay repeats the captured torch ops and Triton launches on the same
tensors with the same scalars, and runs none of the Python between them.
"""

import contextlib
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_SYNCS = ("_local_scalar_dense", "item", "nonzero", "is_nonzero")


class Graph(TorchDispatchMode):
    capturing = None

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        assert op.overloadpacket.__name__ not in _SYNCS, f"{op} in a capture"
        result = op(*arguments, **options or {})
        self.steps.append((op, arguments, options or {}, result))
        return result

    def capture_begin(self, **_):
        Graph.capturing = self.__enter__()

    def capture_end(self):
        Graph.capturing = self.__exit__(None, None, None)

    @torch.inference_mode()
    def replay(self):
        for step, arguments, options, kept in self.steps:
            result = step(*arguments, **options)
            for old, new in zip(tree_leaves(kept), tree_leaves(result), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def _record_launches():
    from triton.runtime.interpreter import GridExecutor

    launch = GridExecutor.__call__

    def record(kernel, *arguments, **options):
        if Graph.capturing:
            Graph.capturing.steps.append((launch, (kernel, *arguments), options, None))
        with _disable_current_modes():
            launch(kernel, *arguments, **options)

    GridExecutor.__call__ = record


@contextlib.contextmanager
def _capturing(cuda_graph, **_):
    cuda_graph.capture_begin()
    yield
    cuda_graph.capture_end()


def _attend_in_full_graphs():
    """As FlashAttention's kernel does, a step of the graph reads the plan of the live batch."""
    from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
    from sglang.srt.model_executor.runner_backend import full_cuda_graph_backend as backend
    from sglang.srt.models.deepseek_common import attention_backend_handler as handler

    host_extend = TritonAttnBackend.forward_extend

    def extend(*arguments, **options):
        with _disable_current_modes():
            graph, Graph.capturing = Graph.capturing, None
            out = host_extend(*arguments, **options)
        if graph:
            graph.steps.append((host_extend, arguments, options, out))
        Graph.capturing = graph
        return out

    def plan(attention, batch, in_capture=False):
        attention.init_forward_metadata(batch)

    TritonAttnBackend.forward_extend = extend
    TritonAttnBackend.supports_full_cuda_graph_chunked_prefix = True
    handler._support_mha_one_shot = lambda *_: True  # it sums a CPU tensor, which a capture allows
    TritonAttnBackend.init_forward_metadata_out_graph = plan
    backend.get_or_create_global_graph_memory_pool, torch.cpu.graph = lambda _: (0, 0), _capturing


class _NoCpu(str):
    """SGLang captures nothing if its device equals "cpu"."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return False


def install(is_full):
    from sglang.srt.model_executor.model_runner_components import cuda_graph_setup as setup
    from sglang.srt.model_executor.runner import prefill_cuda_graph_runner as runner
    from sglang.srt.model_executor.runner_backend import breakable_cuda_graph_backend as backend
    from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
        breakable_cuda_graph as segments,
    )

    host_capture = setup.capture_prefill_graph

    def capture_prefill_graph(*, model_runner, **options):
        model_runner.device = _NoCpu("cpu")
        try:
            return host_capture(model_runner=model_runner, **options)
        finally:
            model_runner.device = "cpu"

    def graph_runner(model_runner):
        model_runner.device = "cpu"
        return runner.PrefillCudaGraphRunner(model_runner)

    setup.capture_prefill_graph, setup.PrefillCudaGraphRunner = capture_prefill_graph, graph_runner
    setup.get_available_gpu_memory = runner.get_available_gpu_memory = lambda *_, **__: 1.0
    runner.get_or_create_global_graph_capture_stream = lambda: None
    runner.graph_capture = lambda stream: contextlib.nullcontext(SimpleNamespace(stream=None))
    backend.get_or_create_global_graph_memory_pool = lambda _: (0, 0)
    torch.cuda.CUDAGraph, segments.get_device_module = Graph, lambda: torch.cpu
    _record_launches()
    if is_full:
        _attend_in_full_graphs()
