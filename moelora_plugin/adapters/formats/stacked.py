"""Layouts with 3D tensors: A [E or 1, r, in], B [E or 1, out, r]. All experts share one of 1."""

import re
from collections import defaultdict

from moelora_plugin.adapters.canonical import Factors
from moelora_plugin.adapters.formats.interface import Context
from moelora_plugin.adapters.formats.per_expert import PerExpert
from moelora_plugin.adapters.formats.projections import FUSED, PROJECTION, projection_factors
from moelora_plugin.adapters.tensor_keys import ABSENT, SavedModule, half_a_module

_NAME = re.compile(rf"experts\.(?P<projection>{PROJECTION})")


class Stacked:
    """`experts.w1` from Tinker, and `experts.gate_up_proj` from Megatron-Bridge."""

    def claims(self, module: SavedModule) -> bool:
        return module.a.ndim == module.b.ndim == 3 and bool(_NAME.fullmatch(module.local_name))

    def read(self, modules: list[SavedModule], context: Context) -> list[Factors]:
        geometry, factors = context.geometry, []
        for name, local_name, a, b, *_ in modules:
            if len(a) == len(b):
                context.findings.layout("stacked", "3D factors, under the projection's name")
            else:
                context.findings.layout("shared-outer", "3D factors, one of them of leading size 1")
            projection, scale = local_name.partition(".")[2], context.config.scale(name, a.shape[1])
            experts = range(geometry.experts)
            factors += projection_factors(projection, experts, a, b, scale, name, context)
        return factors


class SharedBesideIndexed:
    """Megatron-Bridge's shared-outer export: one factor at `experts.up_proj`, of leading size 1,
    and the other at each `experts.3.up_proj`."""

    def claims(self, module: SavedModule) -> bool:
        if (module.a is ABSENT) == (module.b is ABSENT):
            return False
        present = module.b if module.a is ABSENT else module.a
        if present.ndim == 3 and len(present) == 1:
            return bool(_NAME.fullmatch(module.local_name))
        return present.ndim == 2 and bool(PerExpert.name.fullmatch(module.local_name))

    def read(self, modules: list[SavedModule], context: Context) -> list[Factors]:
        context.findings.layout("shared-outer", "a factor saved once, beside one for each expert")
        shared = {m["projection"]: one for one in modules if (m := _NAME.fullmatch(one.local_name))}
        unused, alike = dict(shared), defaultdict(list)
        for module in modules:
            if match := PerExpert.name.fullmatch(module.local_name):
                projection = key = match["projection"]
                if key not in shared and key in ("gate_proj", "up_proj") and module.a is ABSENT:
                    key = FUSED
                if key not in shared or (shared[key].a is ABSENT) == (module.a is ABSENT):
                    raise half_a_module(module)
                unused.pop(key, None)
                own = module.b if module.a is ABSENT else module.a
                alike[projection, key, own.shape].append((int(match["expert"]), own, module.name))
        if unused:
            raise half_a_module(unused.popitem()[1])

        factors = []
        for (projection, key, _), members in alike.items():
            experts, matrices, names = map(list, zip(*members, strict=True))
            once = shared[key]
            a, b = (matrices, once.b) if once.a is ABSENT else (once.a, matrices)
            # Bridge records a rank under the name of whichever module holds A.
            scale = context.config.scale(names[0] if once.a is ABSENT else once.name, len(a[0]))
            factors += projection_factors(projection, experts, a, b, scale, names, context)
        return factors
