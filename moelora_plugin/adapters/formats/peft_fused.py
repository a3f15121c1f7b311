"""PEFT's `target_parameters` layout, which Unsloth, Axolotl and Megatron-Bridge also write.

Each parameter has two 2D tensors for all of its experts. The key does not name the parameter, so
it is told from the sizes, then from the config and the nesting.
"""

import itertools
from dataclasses import dataclass

from moelora_kernels.table import Target
from moelora_plugin.adapters.canonical import ExpertGeometry, Factors
from moelora_plugin.adapters.formats import writers
from moelora_plugin.adapters.formats.interface import Context
from moelora_plugin.adapters.formats.projections import FUSED, projection_factors
from moelora_plugin.adapters.tensor_keys import SavedModule
from moelora_plugin.errors import AdapterError

# In the order in which PEFT nests two wrapped parameters: the first one is innermost.
_NESTED = ("experts.base_layer", "experts")
_NAMED = {"input_linear": False, "output_linear": True}


@dataclass(frozen=True)
class _Reading:
    is_down: tuple[bool, ...]  # for each module
    is_swapped: bool


def _projection(is_down: bool, geometry: ExpertGeometry) -> str:
    if is_down:
        return "down_proj"
    return FUSED if geometry.activation.gated else "up_proj"


def _path(module: SavedModule, is_down: bool, geometry: ExpertGeometry) -> str:
    """The parameter's path, which the config's patterns and markers use in place of the key."""
    if module.local_name in _NAMED:
        return f"{module.name}.weight"
    return f"{module.block}.experts.{_projection(is_down, geometry)}"


def _fits(module: SavedModule, is_down: bool, is_swapped: bool, geometry: ExpertGeometry) -> bool:
    if is_down != _NAMED.get(module.local_name, is_down):
        return False
    first_gemm = (geometry.hidden, geometry.width * geometry.activation.inputs)
    sizes = geometry.sizes(Target.DOWN) if is_down else first_gemm
    stacked = len(module.a)
    return (
        (module.a.shape[1], len(module.b)) == (sizes[::-1] if is_swapped else sizes)
        and stacked == module.b.shape[1]
        and stacked % geometry.experts == 0
    )


def _fitting_readings(modules: list[SavedModule], geometry: ExpertGeometry) -> list[_Reading]:
    readings = [
        _Reading(downs, is_swapped)
        for downs in itertools.permutations((False, True), len(modules))
        for is_swapped in (False, True)
        if all(_fits(*pair, is_swapped, geometry) for pair in zip(modules, downs, strict=True))
    ]
    if not readings:
        raise AdapterError(
            f"{' with '.join(module.describe() for module in modules)} does not fit this model's "
            f"{geometry.experts} experts of hidden size {geometry.hidden} and width "
            f"{geometry.width}. Serve the base model that the adapter was trained on."
        )
    return readings


def _differ_in_projection(readings: list[_Reading]) -> bool:
    return len({reading.is_down for reading in readings}) > 1


def _choose_reading(modules: list[SavedModule], context: Context) -> tuple[_Reading, str]:
    """With the evidence that settled it."""
    geometry, config, name = context.geometry, context.config, modules[0].name
    readings, evidence = _fitting_readings(modules, geometry), "the shapes fit in one way only"
    declared = writers.declared_orientation(config)
    if declared:
        readings = [reading for reading in readings if reading.is_swapped == declared.value]
        evidence = declared.evidence
        if not readings:
            raise AdapterError(f"{name!r} does not fit, given that {evidence}. Remove that field.")

    # Nesting is reversed in quantised modules, so it stands only if the orientation agrees.
    is_open = geometry.may_be_saved_inputs_first and not declared
    goes_by_nesting = len(modules) == 2 and _differ_in_projection(readings) and not is_open
    if goes_by_nesting:
        readings = [reading for reading in readings if reading.is_down == (False, True)]
        evidence = "PEFT nests the up projection inside the down projection"
    elif len(modules) == 1 and _differ_in_projection(readings):
        named = [
            reading
            for reading in readings
            if config.targets_parameter(_path(modules[0], reading.is_down[0], geometry))
        ]
        if named and not _differ_in_projection(named):
            readings, evidence = named, "target_parameters names the projection"

    goes_by_version = not (declared or is_open)
    versioned = writers.versioned_orientation(config, geometry.family) if goes_by_version else None
    if versioned and (len(readings) > 1 or goes_by_nesting):
        readings = [reading for reading in readings if reading.is_swapped == versioned.value]
        evidence = versioned.evidence
    if len(readings) == 1:
        return readings[0], evidence
    if _differ_in_projection(readings) and (declared or versioned):
        raise AdapterError(
            f"{name!r} fits both the up and the down projection. "
            'List the one that was trained under "target_parameters" in adapter_config.json.'
        )
    raise AdapterError(
        f"{modules[0].describe()} fits this model with A and B either way round, and its config "
        f"does not settle which. To load it, {writers.SET_ORIENTATION}."
    )


def _is_grouped(path: str, rank: int, is_swapped: bool, why: str, context: Context) -> bool:
    layout = f"fused, {'swapped' if is_swapped else 'straight'}"
    if 1 in (rank, context.geometry.experts):  # both packings are the same
        context.findings.layout(layout, why)
        return False
    verdict = writers.packing(context.config, context.geometry.family, path, is_swapped)
    packing = "grouped by expert" if verdict.value else "rank-major"
    context.findings.layout(f"{layout}, {packing}", why, verdict.evidence)
    return verdict.value


class PeftFused:
    def claims(self, module: SavedModule) -> bool:
        return module.a.ndim == module.b.ndim == 2 and module.local_name in (*_NESTED, *_NAMED)

    def read(self, modules: list[SavedModule], context: Context) -> list[Factors]:
        geometry, experts = context.geometry, context.geometry.experts
        modules = sorted(modules, key=lambda module: (*_NESTED, *_NAMED).index(module.local_name))
        reading, evidence = _choose_reading(modules, context)
        rows = writers.fused_rows(context.config, geometry, reading.is_swapped)
        factors = []
        for module, is_down in zip(modules, reading.is_down, strict=True):
            path, rank = _path(module, is_down, geometry), len(module.a) // experts
            scale = context.config.scale(path, rank)
            a = module.a.unflatten(0, (experts, rank))
            if _is_grouped(path, rank, reading.is_swapped, evidence, context):
                b = module.b.unflatten(1, (experts, rank)).permute(1, 0, 2)
            else:
                b = module.b.unflatten(1, (rank, experts)).permute(2, 0, 1)
            if reading.is_swapped:
                a, b = b.transpose(1, 2), a.transpose(1, 2)
            projection, name = _projection(is_down, geometry), module.name
            factors += projection_factors(
                projection, range(experts), a, b, scale, name, context, rows
            )
        return factors
