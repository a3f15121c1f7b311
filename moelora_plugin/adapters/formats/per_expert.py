"""Layouts with one module for each expert: A [r, in], B [out, r]."""

import re
from collections import defaultdict

from moelora_plugin.adapters.canonical import Factors
from moelora_plugin.adapters.formats.interface import Context
from moelora_plugin.adapters.formats.projections import PROJECTION, projection_factors
from moelora_plugin.adapters.formats.writers import Verdict
from moelora_plugin.adapters.tensor_keys import SavedModule


class PerExpert:
    """`experts.3.up_proj`: PEFT on transformers 4, ms-swift, and most exporters."""

    layout = "per expert"
    name = re.compile(rf"experts\.(?P<expert>[0-9]{{1,9}})\.(?P<projection>{PROJECTION})")

    def claims(self, module: SavedModule) -> bool:
        return module.a.ndim == module.b.ndim == 2 and bool(self.name.fullmatch(module.local_name))

    def known_rows(self, context: Context) -> Verdict | None:
        """ms-swift's Megatron export and PEFT write the same keys and the same config."""
        return None

    def read(self, modules: list[SavedModule], context: Context) -> list[Factors]:
        context.findings.layout(self.layout, "2D factors, under keys that number the expert")
        alike: dict[tuple, list[tuple[int, SavedModule]]] = defaultdict(list)
        for module in modules:
            match, a, b = self.name.fullmatch(module.local_name), module.a, module.b
            assert match
            scale = context.config.scale(module.name, a.shape[0])
            kind = match["projection"], scale, a.shape, b.shape, a.dtype, b.dtype
            alike[kind].append((int(match["expert"]), module))
        return [
            factors
            for (projection, scale, *_), members in alike.items()
            for factors in projection_factors(
                projection,
                [expert for expert, _ in members],
                [module.a for _, module in members],
                [module.b for _, module in members],
                scale,
                [module.name for _, module in members],
                context,
                self.known_rows(context),
                [one.magnitude for _, one in members if one.magnitude is not None] or None,
            )
        ]


class UnslothPerExpert(PerExpert):
    """`experts.gate_up_projs.3`: Unsloth's 4-bit GPT-OSS."""

    layout = "per expert, as Unsloth's 4-bit GPT-OSS"
    name = re.compile(r"experts\.(?P<projection>gate_up_proj|down_proj)s\.(?P<expert>[0-9]{1,9})")

    def known_rows(self, context: Context) -> Verdict:
        return Verdict(context.geometry.activation.interleaved, "Unsloth keeps the model's order")
