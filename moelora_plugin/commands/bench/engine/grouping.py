"""Group the benchmark's engines into groups that fit in the GPU together."""

from collections.abc import Iterable
from dataclasses import replace

from moelora_plugin.commands.bench.engine.scenarios import EngineSpec, Pairing
from moelora_plugin.commands.bench.presets import SLOTS, Model

_GIB = 2**30
_CONTEXT_BYTES = 0.6 * _GIB
_WORKING_BYTES = 2.4 * _GIB  # workspaces, CUDA graphs, and the activations of a prefill
_QUANTISING_BYTES = 2 * _GIB  # a layer in 16 bits, or in two layouts, while it loads
# With scales and padding.
_WEIGHT_BYTES = {"bf16": 2, "fp8": 1, "block-fp8": 1, "mxfp4": 0.58, "int4": 0.52}
_MXFP4_PADDING = 1.05
_USABLE_SHARE = 0.95  # engines that start together also reach their peaks together


def _expert_bytes(model: Model) -> float:
    preset = model.preset
    elements = model.layers * preset.experts * 3 * preset.hidden * preset.width
    return elements * _WEIGHT_BYTES[model.base]


def _slot_bytes(spec: EngineSpec) -> float:
    if spec.adapter is None:
        return 0
    total = SLOTS * replace(spec.adapter, rank=spec.max_rank).size
    if spec.kind == "moelora":  # the default pool admits a fused gate_up of twice the rank
        preset = spec.model.preset
        total *= (3 * preset.hidden + 5 * preset.width) / preset.adapter_elements(1)
    return spec.pool_bytes or total * (_MXFP4_PADDING if spec.model.base == "mxfp4" else 1)


def _own_bytes(spec: EngineSpec) -> float:
    """All but the expert weights."""
    model = spec.model
    attention = sum(inputs * outputs for inputs, outputs in model.attention_sizes.values())
    trunk = 2 * (model.layers * attention + 2 * model.vocabulary * model.preset.hidden)
    is_converted = model.base in ("fp8", "mxfp4", "int4")
    spare = _CONTEXT_BYTES + _WORKING_BYTES + is_converted * _QUANTISING_BYTES
    return trunk + spec.kv_cache_bytes + _slot_bytes(spec) + spare


def engines_of(group: Iterable[Pairing]) -> list[EngineSpec]:
    return list(dict.fromkeys(spec for one in group for spec in one.engines))


def needed_bytes(group: Iterable[Pairing], shared: Model | None) -> float:
    """An estimate. The engines of the model `shared` have one copy of its experts."""
    specs = engines_of(group)
    total = sum(_own_bytes(s) + (s.model != shared) * _expert_bytes(s.model) for s in specs)
    if shared and any(spec.model == shared for spec in specs):
        total += _expert_bytes(shared) + _CONTEXT_BYTES
    return total


def plan(pairings: list[Pairing], shared: Model | None, free_bytes: float) -> list[list[Pairing]]:
    """The groups that use the shared weights come first. What fits nowhere is tried alone."""
    waves: list[list[Pairing]] = []
    room = _USABLE_SHARE * free_bytes
    for one in sorted(pairings, key=lambda one: one.contender.model != shared):
        fitting = [group for group in waves if needed_bytes([*group, one], shared) <= room]
        if fitting:  # by choice, one that has some of its engines already
            min(fitting, key=lambda group: one.contender not in engines_of(group)).append(one)
        else:
            waves.append([one])
    return waves
