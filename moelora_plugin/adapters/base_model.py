"""What reading an adapter needs to know of the base model. An engine answers, or a config."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

import torch

from moelora_plugin.adapters.canonical import ExpertGeometry
from moelora_plugin.errors import AdapterError

_LEAST_SHARE_OF_ROWS = 0.95  # models pad their vocabulary by far less


class Unserved(Enum):
    OTHER_RANK = auto()  # another pipeline stage applies it
    EXCLUDED = auto()  # the engine never runs this module


@dataclass(frozen=True)
class ExpertLayer:
    name: str
    geometry: ExpertGeometry


@dataclass(frozen=True)
class LinearLayer:
    """With its whole sizes, however it is sharded. None is a size that only the host knows."""

    name: str
    inputs: int | None
    outputs: int | None
    is_embedding: bool = False
    slices: tuple[int, ...] = ()  # of the host's layer, if each may have factors of its own


def spans_vocabulary(shape: Sequence[int], whole: Sequence[int]) -> bool:
    """Trainers cut a matrix with a row for each token down to the tokenizer's length."""
    is_alike = len(shape) == 2 and shape[1] == whole[1]
    return is_alike and _LEAST_SHARE_OF_ROWS * whole[0] <= shape[0] <= whole[0]


class BaseModel(Protocol):
    """Takes names as the adapter spells them, and raises `unknown_layer` for those it lacks."""

    def expert_layer(self, saved_block: str) -> ExpertLayer | Unserved: ...

    def linear_layer(self, saved: str) -> LinearLayer | Unserved: ...

    def has_embedding(self, saved: str, weight: torch.Tensor) -> bool | None:
        """Whether `weight` is what the embedding or head `saved` holds; None if it cannot tell."""


def unknown_layer(saved: str) -> AdapterError:
    return AdapterError(
        f"The adapter has weights for {saved!r}, which is not a layer of this model that "
        "can take LoRA. Serve the base model that it was trained on, or remove these weights."
    )


def left_out(saved: str, remedy: str) -> AdapterError:
    """For a layer that the model runs, and to which the engine's flags give no LoRA."""
    return AdapterError(
        f"The adapter has weights for {saved!r}, which this engine runs without LoRA. {remedy}."
    )
