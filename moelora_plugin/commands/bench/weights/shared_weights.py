"""One copy of the expert weights for several engines, by CUDA IPC.

A process of its own holds them: torch never frees what it has lent to a process that was killed.
"""

import pickle
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import torch
import torch.multiprocessing

from moelora_plugin.commands.bench.presets import Model
from moelora_plugin.commands.bench.weights.workload import DTYPE
from moelora_plugin.commands.bench.worker import Worker, WorkerStoppedError, serve

WEIGHT_SIZE = 0.02  # the standard deviation
SHAREABLE = {"bf16": DTYPE, "block-fp8": torch.float8_e4m3fn}  # engines use these as they are


def draw_weight(weight: torch.Tensor, generator: torch.Generator | None = None) -> torch.Tensor:
    """FP8 values are for scales of WEIGHT_SIZE."""
    if weight.itemsize > 1:
        return weight.normal_(0, WEIGHT_SIZE, generator=generator)
    return weight.copy_(torch.empty_like(weight, dtype=DTYPE).normal_(generator=generator))


class _Holder:
    def __init__(self) -> None:
        # For CPU tensors, whose default way needs a parent in common.
        torch.multiprocessing.set_sharing_strategy("file_system")
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._sample = torch.ones(8, device=self._device)
        self._weights: list[torch.Tensor] = []

    def sample(self) -> bytes:
        return bytes(ForkingPickler.dumps(self._sample))

    def handles(self, model: Model) -> bytes:
        """For one engine: gate_up, then down, of each layer."""
        if not self._weights:
            torch.manual_seed(0)
            experts, hidden, width = model.preset.experts, model.preset.hidden, model.preset.width
            self._weights = [
                draw_weight(torch.empty(size, dtype=SHAREABLE[model.base], device=self._device))
                for size in [(experts, 2 * width, hidden), (experts, hidden, width)] * model.layers
            ]
            self._weights[-1][0, 0, 0].float().item()  # waits until all are drawn
        return bytes(ForkingPickler.dumps(self._weights))


def start_holder(log: Path) -> Worker:
    return Worker("moelora_plugin.commands.bench.weights.shared_weights", log, {})


def can_share(holder: Worker) -> bool:
    """Some containers refuse CUDA IPC."""
    try:
        return bool(pickle.loads(holder.call("sample")).all())
    except (WorkerStoppedError, RuntimeError, OSError):
        return False


if __name__ == "__main__":
    serve(_Holder())
