"""What reading an adapter needs to know of the base model. An engine answers, or a config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

import torch

from moelora_plugin.adapters.canonical import EXTRAS, ExpertGeometry
from moelora_plugin.adapters.module_names import standard_name
from moelora_plugin.errors import AdapterError

_LEAST_SHARE_OF_ROWS = 0.95  # models pad their vocabulary by far less
_ROUTERS = ("gate", "router", "shared_expert_gate")
_MOST_ROUTED = 1024
PLAIN_ONLY = dict.fromkeys(EXTRAS, "moelora serves only plain LoRA on that layer")


class Unserved(Enum):
    OTHER_RANK = auto()  # another pipeline stage applies it
    EXCLUDED = auto()  # the engine never runs this module


@dataclass(frozen=True)
class ExpertLayer:
    name: str
    geometry: ExpertGeometry
    dora_fault: str | None = None  # why it cannot take DoRA, with the remedy


@dataclass(frozen=True)
class LinearLayer:
    """With its whole sizes, however it is sharded. None is a size that only the host knows."""

    name: str
    inputs: int | None
    outputs: int | None
    is_embedding: bool = False
    slices: tuple[int, ...] = ()  # of the host's layer, if each may have factors of its own
    # The kinds of `Extras` that it cannot take, each with the cause.
    refused: Mapping[str, str] = field(default_factory=PLAIN_ONLY.copy, compare=False)
    is_norm: bool = False
    # Of Inkling's dense gate_up_proj, which the hosts, and so the files, hold in either order.
    is_interleaved: bool | None = None

    @property
    def has_vocabulary(self) -> bool:
        return self.is_embedding or standard_name(self.name) == "lm_head"


def is_router(name: str, outputs: int) -> bool:
    """Such a layer is small enough to be served whole, as factors of full rank."""
    leaf = (standard_name(name) or name).rpartition(".")[2]
    return leaf in _ROUTERS and outputs <= _MOST_ROUTED


def refused_extras(has_bias: bool, takes_weight: bool) -> dict[str, str]:
    """Of a linear layer, whatever the engine."""
    refused = {} if has_bias else {"bias": "this model's layer has no bias"}
    cause = "moelora serves whole weights only for routers, norms, the head and the embedding"
    return refused if takes_weight else refused | {"weight": cause}


def embedding_layer(name: str, tokens: int, hidden: int) -> LinearLayer:
    refused = {kind: cause for kind, cause in PLAIN_ONLY.items() if kind != "weight"}
    refused["magnitude"] = "moelora has no DoRA for embeddings"
    return LinearLayer(name, tokens, hidden, is_embedding=True, refused=refused)


def norm_layer(name: str, size: int) -> LinearLayer:
    refused = dict.fromkeys(EXTRAS.keys() - {"weight"}, "moelora serves only a norm's weight")
    return LinearLayer(name, 0, size, refused=refused, is_norm=True)


def spans_vocabulary(shape: Sequence[int], whole: Sequence[int]) -> bool:
    """Trainers cut a matrix with a row for each token down to the tokenizer's length."""
    is_alike = len(shape) == 2 and shape[1] == whole[1]
    return is_alike and _LEAST_SHARE_OF_ROWS * whole[0] <= shape[0] <= whole[0]


class BaseModel(Protocol):
    """Takes names as the adapter spells them, and raises `unknown_layer` for those it lacks."""

    def expert_layer(self, saved_block: str) -> ExpertLayer | Unserved: ...

    def linear_layer(self, saved: str) -> LinearLayer | Unserved: ...

    @property
    def is_tied(self) -> bool:
        """Whether the head's weight is the embedding's."""

    def holds(self, saved: str, leaf: str, tensor: torch.Tensor) -> bool:
        """Whether `tensor` is known to be what the module `saved` has under the name `leaf`."""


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
