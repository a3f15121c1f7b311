"""Stand-ins for vLLM's gated activations and its norm. Ungated activations are torch already."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


def silu_and_mul(out: Tensor, gate_up: Tensor) -> None:
    gate, up = gate_up.float().chunk(2, dim=-1)
    out.copy_(functional.silu(gate) * up)


def gelu_and_mul(out: Tensor, gate_up: Tensor) -> None:
    gate, up = gate_up.float().chunk(2, dim=-1)
    out.copy_(functional.gelu(gate) * up)


def gelu_tanh_and_mul(out: Tensor, gate_up: Tensor) -> None:
    gate, up = gate_up.float().chunk(2, dim=-1)
    out.copy_(functional.gelu(gate, approximate="tanh") * up)


def silu_and_mul_with_clamp(
    out: Tensor, gate_up: Tensor, limit: float, alpha: float = 1.0, beta: float = 0.0
) -> None:
    gate, up = gate_up.chunk(2, dim=-1)
    out.copy_(_clamped_swiglu(gate, up, limit, alpha, beta))


def swigluoai_and_mul(
    out: Tensor, interleaved: Tensor, alpha: float = 1.702, limit: float = 7.0
) -> None:
    out.copy_(_clamped_swiglu(interleaved[..., 0::2], interleaved[..., 1::2], limit, alpha, 1.0))


def situ_and_mul(out: Tensor, gate_up: Tensor, beta: float, linear_beta: float) -> None:
    gate, up = gate_up.float().chunk(2, dim=-1)
    up = (up / linear_beta).tanh() * linear_beta if linear_beta > 0 else up
    out.copy_((gate / beta).tanh() * beta * gate.sigmoid() * up)


def _clamped_swiglu(gate: Tensor, up: Tensor, limit: float, alpha: float, beta: float) -> Tensor:
    gate = gate.float().clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.float().clamp(-limit, limit) + beta)


def rms_norm(out: Tensor, rows: Tensor, weight: Tensor | None, epsilon: float) -> None:
    """Layers take their torch forward, but K2-Horizon calls the op itself."""
    normed = functional.rms_norm(rows.float(), rows.shape[-1:], eps=epsilon)
    out.copy_(normed if weight is None else normed * weight)


OPS: list[Callable[..., object]] = [
    silu_and_mul,
    gelu_and_mul,
    gelu_tanh_and_mul,
    silu_and_mul_with_clamp,
    swigluoai_and_mul,
    situ_and_mul,
    rms_norm,
]
