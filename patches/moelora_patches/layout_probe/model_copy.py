"""A copy of a model with no weights, whose `load_weights` can run without touching the model."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import nn

_WEIGHT_NAMES = ("weight_packed", "qweight", "weight")
_RANK = ("tp_rank", "tp_size")


def weight_name(linear: nn.Module) -> str | None:
    """As in checkpoints. None for a layer that is filled from other layers after the load."""
    return next((name for name in _WEIGHT_NAMES if linear._parameters.get(name) is not None), None)


def _ignore(*arguments: Any, **options: Any) -> bool:
    return True


def _whole(weight: torch.Tensor, loaded: torch.Tensor) -> None:
    weight.data.copy_(loaded)


class ModelCopy:
    """Takes the host's class of weights, a test for what its loaders change besides modules and
    containers, and the names of methods to skip."""

    def __init__(
        self,
        model: nn.Module,
        weight_class: type,
        has_state: Callable[[Any], bool],
        skipped: Sequence[str] = (),
    ) -> None:
        self._copies: dict[int, Any] = {}
        self._weight_class, self._has_state, self._skipped = weight_class, has_state, skipped
        self.model = self._copy(model)

    def _copy(self, value: Any) -> Any:
        """Copies what a loader may change, and shares the rest, such as configs."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        copy: Any = value
        if isinstance(value, nn.Module) or self._has_state(value):
            copy = self._copies[id(value)] = object.__new__(type(value))
            vars(copy).update({key: self._copy(one) for key, one in vars(value).items()})
            vars(copy).update({name: _ignore for name in self._skipped if hasattr(copy, name)})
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

    def set_weight(self, linear: Any, data: torch.Tensor, context: Callable[[], Any]) -> None:
        """Gives the copy of `linear` an unquantised weight, loaded as the real one is.

        The loader runs in `context`, since some hosts call it on other threads.
        """
        name = weight_name(linear) or "weight"
        owners = getattr(linear, name), linear
        loader = next(filter(None, (getattr(one, "weight_loader", None) for one in owners)), _whole)
        # Online quantisation wraps the loader in one that would process the real layer.
        loader = self._copy(inspect.unwrap(loader))

        @functools.wraps(loader)
        def load(*arguments: Any, **options: Any) -> Any:
            with context():
                return loader(*arguments, **options)

        weight = self._weight_class(data=data, input_dim=1, output_dim=0, weight_loader=load)
        vars(weight).update({key: getattr(linear, key) for key in _RANK if hasattr(linear, key)})
        self._copies[id(linear)]._parameters[name] = weight
        vars(self.model).pop("_cached_params_dict", None)  # SGLang's SDAR would load the old ones
