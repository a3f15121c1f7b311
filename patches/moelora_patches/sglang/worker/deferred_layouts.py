"""After a start on dummy weights, outside the sweep, a trainer's updates stand for the checkpoint.

It runs in the scheduler's process. Dummy weights have no order to get wrong. From the first update
on, a layer that the probe cannot reach takes adapters only once every rank has confirmed it.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from moelora_patches.layout_probe import checkpoint
from moelora_patches.sglang.layers.support import is_swept
from moelora_patches.sglang.worker import layouts
from moelora_patches.sglang.worker.expert_layouts import ExpertSamples
from moelora_patches.sglang.worker.reads import from_every_rank
from moelora_patches.sglang.worker.running_model import RunningModel


def deferred_layers(runner: Any, model: RunningModel) -> set[str]:
    is_deferred = runner.load_config.load_format == "dummy" and not is_swept(runner.model)
    return {*model.experts, *model.norms, *model.ends} if is_deferred else set()


class DeferredLayouts:
    def __init__(self, host_model: Any, model: RunningModel, layers: set[str]) -> None:
        self._host_model, self._model, self._open = host_model, model, layers
        self._samples = ExpertSamples(host_model)
        self._matrices: dict[str, checkpoint.Matrix] = {}
        self._vectors: dict[str, torch.Tensor] = {}
        for experts in model.experts.values():
            experts.geometry = replace(experts.geometry, may_be_saved_inputs_first=True)
        self._host_load, host_model.load_weights = host_model.load_weights, self._load_weights

    def _load_weights(self, weights: Iterable[Any], *arguments: Any, **options: Any) -> Any:
        if self._open:
            weights = checkpoint.noting(self._host_model, weights)
        if self._open.isdisjoint(self._model.experts):
            return self._host_load(weights, *arguments, **options)
        self._samples.watch_loaders()
        try:
            return self._host_load(self._samples.noting(weights), *arguments, **options)
        finally:
            self._samples.stop_watching()

    def faults_after_update(self) -> dict[str, str]:
        """The same on every rank. A layer's weights may come in several updates."""
        if not self._open:
            return {}
        self._matrices |= checkpoint.matrices_of(self._host_model)
        self._vectors |= checkpoint.vectors_of(self._host_model)
        verdicts = layouts.held_as_saved(self._model, self._matrices, self._vectors)
        verdicts |= self._samples.verdicts(self._model, self._open)
        own = layouts.causes({n: one for n, one in verdicts.items() if n in self._open}, self._open)
        faults = {name: cause for one in from_every_rank(own) for name, cause in one.items()}
        self._open = set(faults)
        return faults
