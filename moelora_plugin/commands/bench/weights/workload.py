"""Random weights, adapters and batches of a preset's shape."""

from dataclasses import replace

import torch

from moelora_kernels.moe.layer import GPT_OSS_SWIGLU, Activation, BaseWeights, LayerShape, Routing
from moelora_kernels.table import Target
from moelora_plugin.adapters.canonical import ExpertGeometry, Factors
from moelora_plugin.commands.bench.presets import Preset

DTYPE = torch.bfloat16


def layer_shape(preset: Preset, dtype: torch.dtype) -> LayerShape:
    activation = GPT_OSS_SWIGLU if preset.gpt_oss_style else Activation()
    return LayerShape(preset.experts, preset.top_k, preset.hidden, preset.width, dtype, activation)


def _draw(*size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(size, dtype=dtype, device=device).normal_(0, size[-1] ** -0.5)


def random_base(shape: LayerShape, device: torch.device, *, bias: bool) -> BaseWeights:
    sizes: list[tuple[int, ...]] = [
        (shape.experts, shape.activation.inputs * shape.width, shape.hidden),
        (shape.experts, shape.hidden, shape.width),
    ]
    gate_up, down = (_draw(*size, dtype=shape.dtype, device=device) for size in sizes)
    gate_up_bias, down_bias = (
        _draw(*size[:2], dtype=shape.dtype, device=device) if bias else None for size in sizes
    )
    return BaseWeights(gate_up, down, gate_up_bias, down_bias)


def random_adapter(shape: LayerShape, rank: int, device: torch.device) -> list[Factors]:
    """With one A for gate and up where they are interleaved, since they are trained as one."""
    geometry, experts = ExpertGeometry(shape.experts, shape.hidden, shape.width), shape.experts
    gate, up, down = (
        Factors(
            target,
            range(experts),
            _draw(experts, rank, geometry.sizes(target)[0], dtype=shape.dtype, device=device),
            _draw(experts, geometry.sizes(target)[1], rank, dtype=shape.dtype, device=device),
            scale=1.0,
            source=target.name,
        )
        for target in Target
    )
    return [gate, replace(up, a=gate.a) if shape.activation.interleaved else up, down]


def token_adapters(tokens: int, adapters: int) -> list[int]:
    """Adapter ids from 1, in equal runs, as the requests of a batch give them."""
    return [token * min(adapters, tokens) // tokens + 1 for token in range(tokens)]


def random_batch(
    shape: LayerShape, tokens: int, slots: torch.Tensor, routing: str
) -> tuple[torch.Tensor, Routing]:
    """With "zipf" routing, the n-th expert is drawn with weight 1/n."""
    device = slots.device
    popularity = torch.ones(shape.experts, device=device)
    if routing == "zipf":
        popularity /= torch.arange(1, shape.experts + 1, device=device)
    experts = torch.multinomial(popularity.expand(tokens, -1), shape.top_k).int()
    weights = torch.randn(experts.shape, device=device).softmax(1)
    x = torch.randn(tokens, shape.hidden, device=device, dtype=shape.dtype)
    return x, Routing(experts, weights, slots)


def random_batches(
    shape: LayerShape, tokens: int, slots: torch.Tensor, routing: str
) -> list[tuple[torch.Tensor, Routing]]:
    """Small batches touch few experts; several routings keep those out of the L2 cache."""
    draws = max(1, min(12, 512 // tokens))
    return [random_batch(shape, tokens, slots, routing) for _ in range(draws)]


def adapter_bytes(preset: Preset, rank: int, experts: torch.Tensor, slots: torch.Tensor) -> int:
    """The factors that a batch cannot avoid reading: each (adapter, expert) once."""
    touched = (slots[: len(experts), None] * preset.experts + experts).unique().numel()
    return touched * preset.adapter_elements(rank) * DTYPE.itemsize
