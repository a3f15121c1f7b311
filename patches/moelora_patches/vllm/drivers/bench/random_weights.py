"""Hands vLLM's dummy loader to the benchmark's own weights."""

import contextlib
from collections.abc import Iterator

import torch

from moelora_patches.patching import HostMethod, Patches, PatchTarget
from moelora_plugin.commands.bench.weights.random_model import RandomModel

_LOADER = "vllm.model_executor.model_loader.dummy_loader"
_DRAW = PatchTarget(f"{_LOADER}:initialize_single_dummy_weight")
_DRAW_MODULE = PatchTarget(f"{_LOADER}:initialize_dummy_weights")  # in older releases, past `_DRAW`


@contextlib.contextmanager
def drawn_while_loading(shared: list[torch.Tensor]) -> Iterator[None]:
    weights = RandomModel(shared)

    def decorate(host_draw: HostMethod) -> HostMethod:
        def draw(tensor: torch.Tensor, name: str = "") -> None:
            if not weights.draw(tensor, name):
                host_draw(tensor)

        return draw

    def draw_module(module: torch.nn.Module, *_: object) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            getattr(*_DRAW.locate())(parameter, name)

    patches = Patches()
    patches.replace(_DRAW, decorate)
    if not _DRAW_MODULE.fault():
        patches.replace(_DRAW_MODULE, lambda _: draw_module)
    try:
        with weights.adopting():
            yield
    finally:
        patches.undo()
