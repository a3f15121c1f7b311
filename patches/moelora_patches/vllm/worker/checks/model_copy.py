"""A copy of a model with no weights, whose `load_weights` can run without touching the model."""

import inspect
from collections import OrderedDict
from types import MethodType
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.parameter import ModelWeightParameter

_WEIGHT_NAMES = ("weight_packed", "qweight", "weight")


def weight_name(linear: nn.Module) -> str | None:
    """As in checkpoints. None for a layer that is filled from other layers after the load."""
    return next((name for name in _WEIGHT_NAMES if linear._parameters.get(name) is not None), None)


def _ignore(*arguments: Any, **options: Any) -> bool:
    return True


class ModelCopy:
    def __init__(self, model: nn.Module) -> None:
        self._copies: dict[int, Any] = {}
        self.model = self._copy(model)

    def _copy(self, value: Any) -> Any:
        """Copies what a loader may change, and shares the rest, such as configs."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        copy: Any = value
        if isinstance(value, nn.Module | QuantizeMethodBase):
            copy = self._copies[id(value)] = object.__new__(type(value))
            vars(copy).update({key: self._copy(one) for key, one in vars(value).items()})
        elif isinstance(value, torch.Tensor):
            copy = self._copies[id(value)] = torch.empty(
                value.shape, dtype=value.dtype, device="meta"
            )
            if isinstance(value, nn.Parameter):
                copy = self._copies[id(value)] = nn.Parameter(copy, requires_grad=False)
                vars(copy)["weight_loader"] = _ignore
        elif type(value) in (dict, OrderedDict):
            copy = self._copies[id(value)] = type(value)()
            copy.update({key: self._copy(one) for key, one in value.items()})
        elif type(value) in (list, tuple, set):
            copy = type(value)(map(self._copy, value))
        elif isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            copy = MethodType(value.__func__, self._copy(value.__self__))
        return copy

    def set_weight(self, linear: Any, name: str, data: torch.Tensor) -> None:
        """Gives the copy of `linear` an unquantised weight, loaded as the real one is."""
        # Online quantisation wraps the loader in one that would process the real layer.
        loader = getattr(getattr(linear, name), "weight_loader", None) or linear.weight_loader
        weight = ModelWeightParameter(
            data=data, input_dim=1, output_dim=0, weight_loader=self._copy(inspect.unwrap(loader))
        )
        weight.tp_rank, weight.tp_size = linear.tp_rank, linear.tp_size
        self._copies[id(linear)]._parameters[name] = weight
