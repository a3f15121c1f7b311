"""What the names of expert projections mean."""

from collections.abc import Sequence

import torch

from moelora_kernels.moe.layer import Activation
from moelora_kernels.table import Target
from moelora_plugin.adapters.canonical import Factors, Matrices
from moelora_plugin.adapters.formats.interface import Context
from moelora_plugin.adapters.formats.writers import Verdict, gate_up_rows
from moelora_plugin.errors import AdapterError

FUSED = "gate_up_proj"
_GATED = {
    "gate_proj": Target.GATE,
    "up_proj": Target.UP,
    "down_proj": Target.DOWN,
    "w1": Target.GATE,
    "w3": Target.UP,
    "w2": Target.DOWN,
}
_UNGATED = {"up_proj": Target.UP, "down_proj": Target.DOWN, "w1": Target.UP, "w2": Target.DOWN}
PROJECTION = "|".join([FUSED, *_GATED])


def _split_gate_up(b: Matrices, rows: Activation) -> tuple[Matrices, Matrices]:
    if not isinstance(b, list):
        return rows.split(b, 1)
    halves = [rows.split(matrix, 0) for matrix in b]
    return [gate for gate, _ in halves], [up for _, up in halves]


def _own_half(
    magnitudes: list[torch.Tensor] | None, rows: Activation, target: Target
) -> list[torch.Tensor] | None:
    return magnitudes and [rows.split(one, 0)[target] for one in magnitudes]


def projection_factors(
    projection: str,
    experts: Sequence[int],
    a: Matrices,
    b: Matrices,
    scale: float,
    source: str | list[str],
    context: Context,
    known_rows: Verdict | None = None,
    magnitudes: list[torch.Tensor] | None = None,
) -> list[Factors]:
    """Two factors for a fused gate_up; else one.

    `known_rows` is whether the file's writer interleaves gate and up, if its layout shows that.
    """
    name, geometry = source if isinstance(source, str) else source[0], context.geometry
    if not geometry.activation.gated and projection not in _UNGATED:
        raise AdapterError(
            f"{name!r} is for gated experts, and this model's have no gate. "
            "Serve the base model that the adapter was trained on."
        )
    if projection != FUSED:
        target = (_GATED if geometry.activation.gated else _UNGATED)[projection]
        return [Factors(target, experts, a, b, scale, source, magnitudes)]
    if not len(b) or len(b[0]) != 2 * geometry.width:
        raise AdapterError(
            f"{name!r} does not fit this model, whose gate and up projections have "
            f"{2 * geometry.width} outputs. Serve the base model that it was trained on."
        )
    rows = gate_up_rows(context.config, geometry, name, known_rows)
    is_interleaved = rows is not None and rows.value
    if rows and is_interleaved != geometry.activation.interleaved:
        order = "gate and up interleaved" if is_interleaved else "gate rows first"
        context.findings.layout(order, rows.evidence)
    saved = Activation(interleaved=is_interleaved)
    return [
        Factors(target, experts, a, half, scale, source, _own_half(magnitudes, saved, target))
        for target, half in zip((Target.GATE, Target.UP), _split_gate_up(b, saved), strict=True)
    ]
