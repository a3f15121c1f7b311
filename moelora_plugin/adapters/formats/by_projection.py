"""Layouts whose keys name the projection."""

import re

from moelora_kernels.table import Target
from moelora_plugin.adapters.canonical import ExpertGeometry, Factors
from moelora_plugin.adapters.peft_config import PeftConfig
from moelora_plugin.adapters.reading import SavedModule
from moelora_plugin.errors import AdapterError

_GATED = {
    "gate_proj": Target.GATE,
    "up_proj": Target.UP,
    "down_proj": Target.DOWN,
    "w1": Target.GATE,
    "w3": Target.UP,
    "w2": Target.DOWN,
}
_UNGATED = {"up_proj": Target.UP, "down_proj": Target.DOWN, "w1": Target.UP, "w2": Target.DOWN}
_PROJECTION = "|".join(_GATED)


def _target(module: SavedModule, geometry: ExpertGeometry) -> Target:
    targets = _GATED if geometry.activation.gated else _UNGATED
    projection = module.local_name.rpartition(".")[2]
    if projection not in targets:
        raise AdapterError(
            f"{module.name!r} is for gated experts, and this model's have no gate. "
            "Serve the base model that the adapter was trained on."
        )
    return targets[projection]


class PerExpert:
    """PEFT with one module for each expert: `experts.3.up_proj`, A [r, in], B [out, r]."""

    _NAME = re.compile(rf"experts\.[0-9]{{1,9}}\.(?:{_PROJECTION})")

    def claims(self, module: SavedModule) -> bool:
        return module.a.ndim == module.b.ndim == 2 and bool(self._NAME.fullmatch(module.local_name))

    def read(
        self, modules: list[SavedModule], geometry: ExpertGeometry, config: PeftConfig
    ) -> list[Factors]:
        return [
            Factors(
                target=_target(module, geometry),
                experts=(int(module.local_name.split(".")[1]),),
                a=module.a[None],
                b=module.b[None],
                scale=config.scale(module.name, len(module.a)),
                source=module.name,
            )
            for module in modules
        ]


class Stacked:
    """`experts.w1`, A [E or 1, r, in], B [E or 1, out, r]: vLLM's shared-outer layout."""

    _NAME = re.compile(rf"experts\.(?:{_PROJECTION})")

    def claims(self, module: SavedModule) -> bool:
        return module.a.ndim == module.b.ndim == 3 and bool(self._NAME.fullmatch(module.local_name))

    def read(
        self, modules: list[SavedModule], geometry: ExpertGeometry, config: PeftConfig
    ) -> list[Factors]:
        return [
            Factors(
                target=_target(module, geometry),
                experts=range(geometry.experts),
                a=module.a,
                b=module.b,
                scale=config.scale(module.name, module.a.shape[1]),
                source=module.name,
            )
            for module in modules
        ]
