"""Note the weights that the host's loader hands to a model: names, shapes and a few values."""

import functools
import re
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from moelora_patches.layout_probe.placement import Placement
from moelora_patches.patching import HostMethod

_SAMPLED_ROWS = 64
_UNQUANTISED = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")
_ONE_EXPERT = re.compile(r"(?<!shared_)experts\.[0-9]+\.")
_by_model: "weakref.WeakKeyDictionary[Any, dict[str, Matrix]]" = weakref.WeakKeyDictionary()
_vectors: "weakref.WeakKeyDictionary[Any, dict[str, torch.Tensor]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Matrix:
    outputs: int
    inputs: int
    row_step: int
    samples: torch.Tensor | None  # of the first column; None if the values need a scale


def matrices_of(model: Any) -> dict[str, Matrix]:
    """By module name. Empty after a load that reads no checkpoint, such as a dummy one."""
    return _by_model.pop(model, {})


def vectors_of(model: Any) -> dict[str, torch.Tensor]:
    """Likewise, the weights of its norms."""
    return _vectors.pop(model, {})


def still_holds(linear: Any, placement: Placement, matrices: Mapping[str, Matrix]) -> bool:
    """Against the values of the real load, since hosts also change weights after it."""
    method = getattr(linear, "quant_method", None)
    if (method and type(method).__name__ not in _UNQUANTISED) or placement.columns[0] != 0:
        return True
    if linear.weight.ndim != 2 or linear.weight.shape[1] != len(placement.columns):
        return True  # repacked for a kernel
    held, first = linear.weight[:, 0].float().cpu(), 0
    for source, rows in placement.runs:
        matrix, own, first = matrices[source.module], held[first:], first + len(rows)
        if matrix.samples is not None:
            (sampled,) = (rows % matrix.row_step == 0).nonzero(as_tuple=True)
            loaded = matrix.samples[rows[sampled] // matrix.row_step].to(linear.weight.dtype)
            if not torch.allclose(own[sampled], loaded.float(), rtol=2**-7, equal_nan=True):
                return False
    return True


def _note(weight: torch.Tensor) -> Matrix:
    outputs, inputs = weight.shape
    step = max(1, outputs // _SAMPLED_ROWS)
    samples = weight[::step, 0].to("cpu", copy=True) if weight.itemsize > 1 else None
    return Matrix(outputs, inputs, step, samples)


def noting(model: Any, weights: Iterable[Any]) -> Iterator[Any]:
    seen, vectors = _by_model.setdefault(model, {}), _vectors.setdefault(model, {})
    for name, weight in weights:
        is_matrix = name.endswith(".weight") and weight.ndim == 2 and weight.numel()
        if is_matrix and weight.is_floating_point() and not _ONE_EXPERT.search(name):
            seen[name.removesuffix(".weight")] = _note(weight)
        elif name.endswith(".weight") and weight.ndim == 1:
            vectors[name.removesuffix(".weight")] = weight.to("cpu", copy=True)
        yield name, weight


def decorate_all_weights(host_weights: HostMethod) -> HostMethod:
    @functools.wraps(host_weights)
    def get_all_weights(loader: Any, model_config: Any, model: Any) -> Iterator[Any]:
        yield from noting(model, host_weights(loader, model_config, model))

    return get_all_weights
