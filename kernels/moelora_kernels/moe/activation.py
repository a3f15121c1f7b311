"""The experts' activation function, in Triton and in torch."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from moelora_kernels.moe.layer import Activation


def activation_arguments(activation: Activation) -> dict[str, object]:
    return {
        "FUNCTION": activation.function,
        "GATED": activation.gated,
        "LIMIT": activation.limit,
        "ALPHA": activation.alpha,
        "BETA": activation.beta,
    }


@triton.jit
def _nonlinearity(x: tl.tensor, FUNCTION: tl.constexpr, ALPHA: tl.constexpr) -> tl.tensor:
    if FUNCTION == "silu":
        y = x * tl.sigmoid(ALPHA * x)
    elif FUNCTION == "gelu":
        y = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2z)
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert(FUNCTION == "relu2")
        y = tl.maximum(x, 0.0) * x
    return y


@triton.jit
def _soft_limit(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return (2 * tl.sigmoid(x * (2 / LIMIT)) - 1) * LIMIT  # tanh, which Triton lacks


@triton.jit
def activate(
    gate: tl.tensor,
    up: tl.tensor,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
) -> tl.tensor:
    if FUNCTION == "situ":
        if LIMIT is not None:
            up = _soft_limit(up, LIMIT)
        y = _soft_limit(gate, ALPHA) * tl.sigmoid(gate) * up
    elif FUNCTION == "silu_step":
        y = tl.minimum(gate * tl.sigmoid(gate), LIMIT) * tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
    elif GATED:
        if LIMIT is not None:
            gate = tl.minimum(gate, LIMIT)
            up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
        y = _nonlinearity(gate, FUNCTION, ALPHA) * (up + BETA)
    else:
        y = _nonlinearity(up, FUNCTION, ALPHA)
    return y


def _nonlinearity_torch(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    match activation.function:
        case "silu":
            return x * torch.sigmoid(activation.alpha * x)
        case "gelu":
            return F.gelu(x)
        case "gelu_tanh":
            return F.gelu(x, approximate="tanh")
        case "relu2":
            return F.relu(x).square()
        case "silu_step":
            return F.silu(x).clamp(max=activation.limit)
        case "situ":
            return activation.alpha * torch.tanh(x / activation.alpha) * torch.sigmoid(x)


def activate_torch(gate: torch.Tensor, up: torch.Tensor, activation: Activation) -> torch.Tensor:
    if not activation.gated:
        return _nonlinearity_torch(up, activation)
    if (limit := activation.limit) is not None:
        up = (
            limit * torch.tanh(up / limit)
            if activation.function == "situ"
            else up.clamp(-limit, limit)
        )
        if activation.function not in ("situ", "silu_step"):
            gate = gate.clamp(max=limit)
    return _nonlinearity_torch(gate, activation) * (up + activation.beta)
