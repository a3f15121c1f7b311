"""Which projections of which layers an adapter changes, with equal layers folded together."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from moelora_kernels.table import Target
from moelora_plugin.adapters.canonical import EXTRAS, ExpertGeometry
from moelora_plugin.adapters.loading import Adapter
from moelora_plugin.adapters.module_names import standard_name

_NUMBERED = re.compile(r"(?P<stack>.+?)\.(?P<number>[0-9]{1,9})\.(?P<projection>.+)")
_SHORTER = {"mlp.gate": "router", "mixer.gate": "router"}
_OBVIOUS = re.compile(r"^self_attn\.|^(?:mlp|mixer)\.(?=shared_)|_proj$")


@dataclass(frozen=True)
class Cell:
    ranks: tuple[int, ...]
    scales: tuple[float, ...]
    experts: tuple[int, int] | None = None  # adapted, and in the layer


@dataclass(frozen=True)
class Row:
    stack: str  # "layers" in the language model; empty for modules in no layer
    layers: list[int]
    projections: dict[str, Cell]

    @property
    def label(self) -> str:
        """Such as `layers 0-2,4`."""
        runs = []
        for _, run in itertools.groupby(enumerate(self.layers), lambda pair: pair[1] - pair[0]):
            first, *others = (layer for _, layer in run)
            runs.append(f"{first}-{others[-1]}" if others else str(first))
        return f"{self.stack} {','.join(runs)}".strip() or "other"


def _place(name: str) -> tuple[tuple[str, int], str]:
    """((stack, layer), projection)"""
    name = standard_name(name) or name
    if not (match := _NUMBERED.fullmatch(name)):
        return ("", 0), name
    projection = _SHORTER.get(match["projection"]) or _OBVIOUS.sub("", match["projection"])
    return (match["stack"], int(match["number"])), projection.replace("shared_experts.", "shared.")


def extras(adapter: Adapter) -> dict[str, list[str]]:
    """For each thing that was trained beside the factors, the projections that have it."""
    found: dict[str, set[str]] = defaultdict(set)
    for name, factors in adapter.linears.items():
        for kind in factors.extras.kinds:
            has_rows = kind == "weight" and factors.extras.tokens is not None
            found["token rows" if has_rows else EXTRAS[kind]].add(_place(name)[1])
    for layer in adapter.experts.values():
        for one in (one for one in layer if one.magnitudes):
            found[EXTRAS["magnitude"]].add(f"experts.{one.target.name.lower()}")
    return {kind: sorted(projections) for kind, projections in found.items()}


def coverage(adapter: Adapter, geometries: Mapping[str, ExpertGeometry]) -> list[Row]:
    """MoE layers that the adapter leaves alone get a row too."""
    layers: dict[tuple[str, int], dict[str, Cell]] = defaultdict(dict)
    for name, geometry in geometries.items():
        cells = layers[_place(name)[0]]
        for target in Target:
            if found := [one for one in adapter.experts.get(name, ()) if one.target is target]:
                cells[f"experts.{target.name.lower()}"] = Cell(
                    tuple(sorted({one.rank for one in found})),
                    tuple(sorted({one.scale for one in found})),
                    (sum(len(one.experts) for one in found), geometry.experts),
                )
    for name, factors in sorted(adapter.linears.items()):
        layer, projection = _place(name)
        if factors.rank:
            layers[layer][projection] = Cell((factors.rank,), (factors.scale,))

    rows: dict[tuple, Row] = {}
    for stack, number in sorted(layers, key=lambda layer: (layer[0] != "layers", layer)):
        cells = layers[stack, number]
        row = rows.setdefault((stack, *cells.items()), Row(stack, [], cells))
        row.layers.extend([number] if stack else [])
    return list(rows.values())
