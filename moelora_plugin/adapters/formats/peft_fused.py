"""PEFT's `target_parameters` layout, as PEFT 0.19.1 and later save it.

A is [E * r, in], expert by expert. B is [out, r * E], rank by rank. The key does not name the
parameter, so it is told from the sizes, then from the nesting or the config.
"""

import itertools

from packaging.version import Version

from moelora_kernels.table import Target
from moelora_plugin.adapters.canonical import ExpertGeometry, Factors
from moelora_plugin.adapters.peft_config import PeftConfig
from moelora_plugin.adapters.reading import SavedModule
from moelora_plugin.errors import AdapterError

_CURRENT_PEFT = Version("0.19.1")
_RESAVE = f"Merge it, or save it in the layout of PEFT {_CURRENT_PEFT} or later."
# In the order in which PEFT nests two wrapped parameters: the first one is innermost.
_NESTED = ("experts.base_layer", "experts")
_NAMED = {"input_linear": False, "output_linear": True}

# A reading says, for each module, whether it is the down projection.
_Reading = tuple[bool, ...]


def _parameter(is_down: bool, geometry: ExpertGeometry) -> str:
    if is_down:
        return "down_proj"
    return "gate_up_proj" if geometry.activation.gated else "up_proj"


def _fits(module: SavedModule, is_down: bool, geometry: ExpertGeometry, swapped: bool) -> bool:
    if is_down != _NAMED.get(module.local_name, is_down):
        return False
    first_gemm = (geometry.hidden, geometry.width * geometry.activation.inputs)
    sizes = geometry.sizes(Target.DOWN) if is_down else first_gemm
    stacked = len(module.a)
    return (
        (module.a.shape[1], len(module.b)) == (sizes[::-1] if swapped else sizes)
        and stacked == module.b.shape[1]
        and stacked % geometry.experts == 0
    )


def _readings(
    modules: list[SavedModule], geometry: ExpertGeometry, swapped: bool
) -> list[_Reading]:
    return [
        reading
        for reading in itertools.permutations((False, True), len(modules))
        if all(_fits(*pair, geometry, swapped) for pair in zip(modules, reading, strict=True))
    ]


def _refuse_other_packings(config: PeftConfig, name: str) -> None:
    """Unsloth has trained B expert by expert, under the same keys and shapes."""
    fields = config.fields
    layouts = {str(fields["lora_B_layout"])} if "lora_B_layout" in fields else set()
    details = fields.get("unsloth_fused_expert_lora")
    parameters = details.get("parameters") if isinstance(details, dict) else None
    for entry in parameters.values() if isinstance(parameters, dict) else ():
        if isinstance(entry, dict) and "lora_B_layout" in entry:
            layouts.add(str(entry["lora_B_layout"]))
    origin = fields.get("auto_mapping")
    unmarked_unsloth = not layouts and isinstance(origin, dict) and origin.get("unsloth_fixed")
    if unmarked_unsloth or layouts - {"rank_major"}:
        raise AdapterError(
            f"{name!r} comes from Unsloth, with lora_B perhaps grouped by expert, which moelora "
            f"does not read. {_RESAVE}"
        )


def _choose_reading(
    modules: list[SavedModule], geometry: ExpertGeometry, config: PeftConfig
) -> _Reading:
    name = modules[0].name
    readings = _readings(modules, geometry, geometry.peft_swaps_factors)
    is_current = (config.peft_version or Version("0")) >= _CURRENT_PEFT
    if _readings(modules, geometry, not geometry.peft_swaps_factors):
        if not readings:
            raise AdapterError(f"{name!r} has A and B swapped, as older PEFT saved them. {_RESAVE}")
        if not is_current:
            raise AdapterError(
                f"{name!r} fits the model in both orientations, and its config names no current "
                f'PEFT. If PEFT {_CURRENT_PEFT} or later saved it, add "peft_version" to '
                "adapter_config.json."
            )
    if not readings:
        shapes = ", ".join(f"A {tuple(m.a.shape)} B {tuple(m.b.shape)}" for m in modules)
        raise AdapterError(
            f"{name!r} ({shapes}) does not fit this model's {geometry.experts} experts of hidden "
            f"size {geometry.hidden} and width {geometry.width}. "
            "Serve the base model that the adapter was trained on."
        )
    if len(readings) == 1 or len(modules) == 2:
        return readings[0]
    targeted = {parameter.rpartition(".")[2] for parameter in config.target_parameters}
    readings = [reading for reading in readings if _parameter(reading[0], geometry) in targeted]
    if len(readings) != 1:
        raise AdapterError(
            f"{name!r} fits both the up and the down projection. "
            'List the one that was trained under "target_parameters" in adapter_config.json.'
        )
    return readings[0]


def _unstack(
    module: SavedModule, is_down: bool, geometry: ExpertGeometry, config: PeftConfig
) -> list[Factors]:
    experts, rank = range(geometry.experts), len(module.a) // geometry.experts
    # Rank and alpha patterns match the parameter's path, not the saved key.
    if module.local_name in _NAMED:
        scale = config.scale(f"{module.name}.weight", rank)
    else:
        scale = config.scale(f"{module.block}.experts.{_parameter(is_down, geometry)}", rank)
    a = module.a.unflatten(0, (len(experts), rank))
    b = module.b.unflatten(1, (rank, len(experts))).permute(2, 0, 1)
    if geometry.peft_swaps_factors:
        a, b = b.transpose(1, 2), a.transpose(1, 2)
    if is_down or not geometry.activation.gated:
        parts = {Target.DOWN if is_down else Target.UP: b}
    else:
        parts = dict(zip((Target.GATE, Target.UP), geometry.activation.split(b, 1), strict=True))
    return [Factors(target, experts, a, part, scale, module.name) for target, part in parts.items()]


class PeftFused:
    def claims(self, module: SavedModule) -> bool:
        return module.a.ndim == module.b.ndim == 2 and module.local_name in (*_NESTED, *_NAMED)

    def read(
        self, modules: list[SavedModule], geometry: ExpertGeometry, config: PeftConfig
    ) -> list[Factors]:
        _refuse_other_packings(config, modules[0].name)
        modules = sorted(modules, key=lambda module: (*_NESTED, *_NAMED).index(module.local_name))
        reading = _choose_reading(modules, geometry, config)
        return [
            factors
            for module, is_down in zip(modules, reading, strict=True)
            for factors in _unstack(module, is_down, geometry, config)
        ]
