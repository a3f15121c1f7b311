"""Weights for an engine's model. The hosts' dummy ones send every token to the same experts."""

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle

from moelora_plugin.commands.bench.weights.shared_weights import WEIGHT_SIZE, draw_weight

_DRAWN_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.uint8, torch.float8_e4m3fn)
_MXFP4_EXPONENT = 127 - 8  # random FP4 values have a size of about 3, which this makes 0.01
_INT4_SIZE = 4.2  # of random values
_EMBEDDING_SIZE = 4  # well above what the layers add, so that each token keeps its own routing


class RandomModel:
    """Experts take `shared`, if there are any."""

    def __init__(self, shared: list[torch.Tensor]) -> None:
        self._unused, self._addresses = list(shared), {weight.data_ptr() for weight in shared}
        self._generators: dict[torch.device, torch.Generator] = {}

    def adopting(self) -> RemovableHandle:
        """A context in which to build the model."""
        return register_module_parameter_registration_hook(self._adopt)

    def _adopt(self, module: torch.nn.Module, name: str, parameter: torch.Tensor | None) -> None:
        unused = self._unused
        if not unused or parameter is None or name not in ("w13_weight", "w2_weight"):
            return
        if parameter.data_ptr() not in self._addresses:
            if (parameter.shape, parameter.dtype) != (unused[0].shape, unused[0].dtype):
                raise RuntimeError(
                    f"The host's {name} differs from the shared one in size or dtype."
                )
            parameter.data = unused.pop(0)

    def draw(self, tensor: torch.Tensor, name: str) -> bool:
        """Before the host quantises it. False for one that is left to the host."""
        if is_int4 := tensor.dtype == torch.int32 and name.endswith("weight_packed"):
            tensor = tensor.data.view(torch.uint8)
        if tensor.dim() < 2 or tensor.is_meta or tensor.dtype not in _DRAWN_TYPES:
            return False
        if tensor.device not in self._generators:
            self._generators[tensor.device] = torch.Generator(tensor.device).manual_seed(0)
        if tensor.dtype == torch.uint8 and "scale" in name:
            tensor.data.fill_(_MXFP4_EXPONENT)
        elif tensor.dtype == torch.uint8:
            codes = tensor.data.random_(generator=self._generators[tensor.device])
            # Code 0 stands for -8. With it the mean is not 0, and all requests decode alike.
            for half in (0x0F, 0xF0) if is_int4 else ():
                codes |= (codes & half == 0).to(torch.uint8) * (half & 0x88)
        elif "scale" in name:  # those of FP8 weights are float32
            tensor.data.fill_(WEIGHT_SIZE / _INT4_SIZE if tensor.itemsize == 2 else WEIGHT_SIZE)
        elif tensor.data_ptr() not in self._addresses:
            draw_weight(tensor.data, self._generators[tensor.device])
        return True


def gpu_bytes(model: torch.nn.Module, shared: list[torch.Tensor]) -> int:
    """torch's own count leaves out what another process allocated."""
    in_use = {parameter.data_ptr() for parameter in model.parameters()}
    lent = sum(weight.nbytes for weight in shared if weight.data_ptr() in in_use)
    return torch.cuda.memory_allocated() + lent


def set_norms_and_embeddings(model: torch.nn.Module) -> None:
    """After loading, when each has its whole name."""
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.fill_(1)
        elif "embed" in name:
            # On a host's tiny weights the adapters would steer the routing, and so look faster.
            if not parameter.std() > WEIGHT_SIZE / 2:
                raise RuntimeError("This release draws its dummy weights in another way.")
            parameter.data.mul_(_EMBEDDING_SIZE / WEIGHT_SIZE)
