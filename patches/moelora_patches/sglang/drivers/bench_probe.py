"""The benchmark's side of SGLang's scheduler process: its weights, and answers about the model."""

import os
import pickle
import threading
from multiprocessing.connection import Connection
from typing import Any

import torch

from moelora_patches.patching import HostMethod, Patches, PatchTarget
from moelora_patches.sglang.drivers.readiness import call_when_ready
from moelora_plugin.commands.bench.weights import random_model

_DRAW = PatchTarget("sglang.srt.model_loader.loader:initialize_dummy_weights")
_EXPERTS = PatchTarget("sglang.srt.layers.moe.topk:TopK.forward")


class _Probe:
    """Called on a thread of its own, while no request runs."""

    def __init__(self, runner: Any, shared: list[torch.Tensor]) -> None:
        self._runner, self._shared, self._watching = runner, shared, Patches()
        self._shares_met: list[float] = []

    def answer(self, pipe: Connection) -> None:
        with pipe:
            while True:
                pipe.send(getattr(self, pipe.recv())())

    def finish_random_weights(self) -> None:
        """SGLang's own LoRA reads adapters in the model's load format, which has no files."""
        from sglang.srt.configs.load_config import LoadConfig

        if self._runner.lora_manager:
            self._runner.lora_manager.load_config = LoadConfig()

    def state(self) -> dict[str, Any]:
        from sglang.srt.layers.moe.utils import get_moe_runner_backend

        manager = type(self._runner.lora_manager).__module__
        return {
            "process": os.getpid(),
            "has_moelora_layers": manager.startswith("moelora_patches"),
            "gpu_bytes": random_model.gpu_bytes(self._runner.model, self._shared),
            "backend": get_moe_runner_backend().value,
        }

    def wait_for_gpu(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    def _counting_experts(self, host_choose: HostMethod) -> HostMethod:
        def forward(router: Any, x: torch.Tensor, logits: torch.Tensor, **options: Any) -> Any:
            chosen = logits.topk(router.topk_config.top_k).indices
            self._shares_met.append(len(chosen.unique()) / logits.shape[1])
            return host_choose(router, x, logits, **options)

        return forward

    def watch_routing(self) -> None:
        """A graph's replay would count nothing."""
        self._graphs = self._runner.prefill_cuda_graph_runner
        self._runner.prefill_cuda_graph_runner = None
        self._watching.replace(_EXPERTS, self._counting_experts)

    def experts_met(self) -> dict[str, float]:
        """The least share, of any layer's experts, that a step has met since `watch_routing`."""
        self._watching.undo()
        self._runner.prefill_cuda_graph_runner = self._graphs
        return {"share": min(self._shares_met)}


def run_scheduler(pipe: Connection, handles: bytes | None, *arguments: Any, **options: Any) -> None:
    from sglang.srt.managers.scheduler import run_scheduler_process

    shared = pickle.loads(handles) if handles else []
    weights = random_model.RandomModel(shared)

    def draw(model: torch.nn.Module) -> None:
        for name, parameter in model.named_parameters():
            weights.draw(parameter, name)
        random_model.set_norms_and_embeddings(model)

    def start_probe(runner: Any) -> None:
        threading.Thread(target=_Probe(runner, shared).answer, args=(pipe,), daemon=True).start()

    Patches().replace(_DRAW, lambda _: draw)
    call_when_ready(start_probe)
    with weights.adopting():
        run_scheduler_process(*arguments, **options)
