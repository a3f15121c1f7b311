"""A shared expert that SGLang keeps after the routed ones. Adapters still name it as an MLP."""

from dataclasses import dataclass

from moelora_kernels.table import Target
from moelora_plugin.adapters.base_model import LinearLayer
from moelora_plugin.adapters.canonical import ExpertGeometry, Factors
from moelora_plugin.adapters.loading import Adapter
from moelora_plugin.adapters.shards.linear_shard import adapted_twice

_PROJECTIONS = {
    "gate_up_proj": (Target.GATE, Target.UP),
    "gate_proj": (Target.GATE,),
    "up_proj": (Target.UP,),
    "down_proj": (Target.DOWN,),
}


@dataclass(frozen=True)
class FusedSharedExpert:
    experts_name: str
    routed: ExpertGeometry

    def _projections(self) -> dict[str, tuple[Target, ...]]:
        block = self.experts_name.rpartition(".")[0]
        return {f"{block}.shared_experts.{leaf}": own for leaf, own in _PROJECTIONS.items()}

    def linear_layers(self) -> dict[str, LinearLayer]:
        """Those that the model would have without the fusion."""
        layers = {}
        for name, targets in self._projections().items():
            inputs, outputs = self.routed.sizes(targets[0])
            layers[name] = LinearLayer(name, inputs, outputs * len(targets))
        return layers

    def move_factors(self, adapter: Adapter) -> None:
        """From its linear layers to its place among the experts. The host's routing weighs it."""
        moved: dict[Target, Factors] = {}
        for name, targets in self._projections().items():
            if (pair := adapter.linears.pop(name, None)) is None:
                continue
            a, expert = pair.a[None], [self.routed.experts]
            for target, b in zip(targets, pair.b.chunk(len(targets)), strict=True):
                if target in moved:
                    raise adapted_twice(moved[target].name(), pair.source)
                moved[target] = Factors(target, expert, a, b[None], pair.scale, pair.source)
        if moved:
            adapter.experts.setdefault(self.experts_name, []).extend(moved.values())
