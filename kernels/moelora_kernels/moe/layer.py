"""What the kernels know about one MoE layer and one batch.

For token t with adapter slot s, and each expert e that t is routed to with weight w:

    h = activation((W_gate[e] + D_gate[s, e]) x, (W_up[e] + D_up[s, e]) x)
    y[t] += w (W_down[e] + D_down[s, e]) h          where D = scale B A

A (token, expert) choice is a *pair*; pair p belongs to token p // top_k.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

# FP8 is e4m3, for activations too. Only the host's GEMMs can read "packed" weights.
WeightKind = Literal["plain", "fp8", "fp8_block", "packed"]


@dataclass(frozen=True)
class Activation:
    """Gated: f(min(gate, limit)) * (clamp(up, ±limit) + beta). Otherwise f(up).

    `alpha` scales the argument of SiLU's sigmoid. Two functions are only gated, and differ:

    - "silu_step" limits the gate after SiLU.
    - "situ" is alpha tanh(gate / alpha) sigmoid(gate), times limit tanh(up / limit).
    """

    function: Literal["silu", "gelu", "gelu_tanh", "relu2", "silu_step", "situ"] = "silu"
    gated: bool = True
    interleaved: bool = False  # gate and up rows alternate, in place of two halves
    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0

    @property
    def inputs(self) -> int:
        return 2 if self.gated else 1

    def split(self, gate_up: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of the gate and up parts along `dim`; the same view twice if there is no gate."""
        if not self.gated:
            return gate_up, gate_up
        if self.interleaved:
            gate, up = gate_up.unflatten(dim, (-1, 2)).unbind(dim + 1)
        else:
            gate, up = gate_up.chunk(2, dim)
        return gate, up


GPT_OSS_SWIGLU = Activation(interleaved=True, limit=7.0, alpha=1.702, beta=1.0)


@dataclass(frozen=True)
class LayerShape:
    """This rank's share of the layer."""

    experts: int
    top_k: int
    hidden: int
    width: int
    dtype: torch.dtype
    activation: Activation = Activation()
    weight_on_input: bool = False  # the caller has already multiplied x by the router weight
    weights: WeightKind = "plain"
    int8_factors: bool = False  # how the pool holds the adapters
    unweighted_rows: bool = False  # the host's second GEMM leaves the router weight to the sum

    @property
    def is_fp8(self) -> bool:
        return self.weights in ("fp8", "fp8_block")

    @property
    def alignment(self) -> int:
        """What every factor's offset, and every row of it, is a multiple of, in elements."""
        return math.gcd(16 if self.int8_factors else 8, self.hidden, self.width)


@dataclass(frozen=True)
class LoraLayer:
    """A layer with its window on the adapter pool. `table.py` describes `arena` and `table`."""

    shape: LayerShape
    arena: torch.Tensor
    table: torch.Tensor
    max_gate_up_rank: int
    max_down_rank: int
    has_gains: bool = False  # an adapter may have DoRA here, which GEMV and `hopper/` do not serve

    @property
    def slots(self) -> int:
        return self.table.shape[0]


@dataclass(frozen=True)
class Fp8Scales:
    """float32 [experts, blocks of outputs, blocks of inputs], with any strides.

    An axis of length 1 spans the weight, and one as long as the weight's has a scale for each row.
    Any other is cut into blocks of `block`.
    """

    gate_up: torch.Tensor
    down: torch.Tensor
    block: tuple[int, int] | None = None

    @classmethod
    def of(
        cls, gate_up: torch.Tensor, down: torch.Tensor, block: Sequence[int] | None, experts: int
    ) -> "Fp8Scales":
        """As hosts hold them: by block, or else one for each expert or each of its rows."""
        if block:
            return cls(gate_up, down, (block[0], block[1]))
        return cls(gate_up.view(experts, -1, 1), down.view(experts, -1, 1))

    def span(self, scales: torch.Tensor, weights: torch.Tensor) -> tuple[int, int]:
        """How many outputs and inputs of `weights` share one of `scales`."""
        outputs, inputs = (
            size // count if count in (1, size) or not self.block else self.block[axis]
            for axis, (count, size) in enumerate(
                zip(scales.shape[1:], weights.shape[1:], strict=True)
            )
        )
        return outputs, inputs


@dataclass(frozen=True)
class Fp8Rows:
    values: torch.Tensor  # contiguous
    scales: torch.Tensor  # float32 [rows or 1, blocks of inputs], with any strides
    group: int = 0  # the columns of a block, if they are fewer than in the weights


@dataclass(frozen=True)
class BaseWeights:
    gate_up: torch.Tensor  # [experts, inputs * width, hidden]
    down: torch.Tensor  # [experts, hidden, width]
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    scales: Fp8Scales | None = None


@dataclass(frozen=True)
class Routing:
    """Contiguous tensors. A pair with expert -1 adds nothing; a slot out of range means base."""

    experts: torch.Tensor  # int32 [tokens, top_k], this rank's expert numbers
    weights: torch.Tensor  # float32 [tokens, top_k]
    slots: torch.Tensor  # int32 [tokens or more]

    @property
    def tokens(self) -> int:
        return self.experts.shape[0]

    @property
    def pairs(self) -> int:
        return self.experts.numel()
