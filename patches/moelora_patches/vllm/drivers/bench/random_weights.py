"""Weights for the benchmark's engines. vLLM's dummy ones send every token to the same experts."""

import contextlib
from collections.abc import Iterator

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from moelora_patches.patching import HostMethod, Patches, PatchTarget
from moelora_plugin.commands.bench.weights.shared_weights import WEIGHT_SIZE, draw_weight

_LOADER = "vllm.model_executor.model_loader.dummy_loader"
_DRAW = PatchTarget(f"{_LOADER}:initialize_single_dummy_weight")
_DRAW_MODULE = PatchTarget(f"{_LOADER}:initialize_dummy_weights")  # in older releases, past `_DRAW`
_DRAWN_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.uint8, torch.float8_e4m3fn)
_MXFP4_EXPONENT = 127 - 8  # random FP4 values have a size of about 3, which this makes 0.01
_EMBEDDING_SIZE = 4  # well above what the layers add, so that each token keeps its own routing


@contextlib.contextmanager
def drawn_while_loading(shared: list[torch.Tensor]) -> Iterator[None]:
    """Matrices are drawn before vLLM quantises them. Experts take `shared`, if there are any."""
    unused, addresses = list(shared), {weight.data_ptr() for weight in shared}
    generators: dict[torch.device, torch.Generator] = {}

    def adopt(module: torch.nn.Module, name: str, parameter: torch.Tensor | None) -> None:
        if not unused or parameter is None or name not in ("w13_weight", "w2_weight"):
            return
        if parameter.data_ptr() not in addresses:
            if (parameter.shape, parameter.dtype) != (unused[0].shape, unused[0].dtype):
                raise RuntimeError(f"vLLM's {name} differs from the shared one in size or dtype.")
            parameter.data = unused.pop(0)

    def decorate(host_draw: HostMethod) -> HostMethod:
        def draw(tensor: torch.Tensor, name: str = "") -> None:
            if tensor.dim() < 2 or tensor.is_meta or tensor.dtype not in _DRAWN_TYPES:
                host_draw(tensor)
                return
            if tensor.device not in generators:
                generators[tensor.device] = torch.Generator(tensor.device).manual_seed(0)
            if tensor.dtype == torch.uint8 and "scale" in name:
                tensor.data.fill_(_MXFP4_EXPONENT)
            elif tensor.dtype == torch.uint8:
                tensor.data.random_(generator=generators[tensor.device])
            elif "scale" in name:
                tensor.data.fill_(WEIGHT_SIZE)
            elif tensor.data_ptr() not in addresses:
                draw_weight(tensor.data, generators[tensor.device])

        return draw

    def draw_module(module: torch.nn.Module, *_: object) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            getattr(*_DRAW.locate())(parameter, name)

    patches = Patches()
    patches.replace(_DRAW, decorate)
    if not _DRAW_MODULE.fault():
        patches.replace(_DRAW_MODULE, lambda _: draw_module)
    try:
        with register_module_parameter_registration_hook(adopt):
            yield
    finally:
        patches.undo()


def set_norms_and_embeddings(model: torch.nn.Module) -> None:
    """After loading, when each has its whole name."""
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.fill_(1)
        elif "embed" in name:
            # On vLLM's tiny weights the adapters would steer the routing, and so look faster.
            if not parameter.std() > WEIGHT_SIZE / 2:
                raise RuntimeError("This vLLM draws its dummy weights in another way. Use 0.36.")
            parameter.data.mul_(_EMBEDDING_SIZE / WEIGHT_SIZE)
