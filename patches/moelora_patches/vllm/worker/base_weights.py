"""Let a trainer load new base weights into a model that has LoRA layers.

Those layers move each weight to another name, and many models' `load_weights` then skip it. So
for the time of a load the model is as it was built.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from vllm.lora.layers import BaseLayerWithLoRA


def _plain(name: str) -> str:
    return name.replace(".base_layer.", ".")


@contextlib.contextmanager
def _without_lora_layers(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for module in list(model.modules()):
            for name, child in list(module._modules.items()):
                if isinstance(child, BaseLayerWithLoRA):
                    restore.callback(module._modules.__setitem__, name, child)
                    module._modules[name] = child.base_layer
            if prefix := vars(module).get("lora_base_layer_prefix"):
                restore.callback(setattr, module, "lora_base_layer_prefix", prefix)
                vars(module)["lora_base_layer_prefix"] = ""
        yield


def accept_both_spellings(model: Any, on_load: Callable[[], None]) -> None:
    """Makes `model.load_weights` take the checkpoint's names, and those with `base_layer`."""
    host_load = model.load_weights

    @functools.wraps(host_load)
    def load_weights(weights: Iterable[tuple[str, torch.Tensor]], *rest: Any, **named: Any) -> Any:
        on_load()
        with _without_lora_layers(model):
            renamed = ((_plain(name), weight) for name, weight in weights)
            if (loaded := host_load(renamed, *rest, **named)) is None:
                return None
            names = set(loaded)
        # The host's loader looks for each of the model's own names among these.
        return names | {name for name, _ in model.named_parameters() if _plain(name) in names}

    model.load_weights = load_weights
