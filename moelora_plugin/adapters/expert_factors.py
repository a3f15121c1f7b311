"""Turn the saved modules of one MoE block into canonical factors, through the format readers."""

from moelora_kernels.table import Target
from moelora_plugin.adapters.canonical import ExpertGeometry, Factors
from moelora_plugin.adapters.config.fields import MERGE
from moelora_plugin.adapters.formats.interface import Context
from moelora_plugin.adapters.tensor_keys import ABSENT, SavedModule, half_a_module
from moelora_plugin.errors import AdapterError
from moelora_plugin.registry import plugin_manager


def _check_factors(all_factors: list[Factors], geometry: ExpertGeometry) -> None:
    taken: dict[Target, dict[int, Factors]] = {target: {} for target in Target}
    for factors in all_factors:
        inputs, outputs = geometry.sizes(factors.target)
        counts = (1, len(factors.experts))
        if len(factors.a) not in counts or len(factors.b) not in counts:
            raise AdapterError(
                f"{factors.name()!r} has A for {len(factors.a)} experts and B for "
                f"{len(factors.b)}, but this model has {geometry.experts}. "
                "Serve the base model that the adapter was trained on."
            )
        a, b = tuple(factors.a[0].shape), tuple(factors.b[0].shape)
        if (a, b) != ((factors.rank, inputs), (outputs, factors.rank)):
            raise AdapterError(
                f"{factors.name()!r} (A {a}, B {b}) does not fit this model, whose "
                f"{factors.target.name.lower()} projection maps {inputs} to {outputs}. "
                "Serve the base model that the adapter was trained on."
            )
        if (last := max(factors.experts)) >= geometry.experts:
            raise AdapterError(
                f"{factors.name(factors.experts.index(last))!r} is for expert {last}, but this "
                f"model has {geometry.experts}. Serve the base model that it was trained on."
            )
        holders = taken[factors.target]
        for index, expert in enumerate(factors.experts):
            if other := holders.get(expert):
                raise AdapterError(
                    f"{other.name(other.experts.index(expert))!r} and {factors.name(index)!r} "
                    "both adapt the same weight. Remove one."
                )
            holders[expert] = factors


def read_layer(modules: list[SavedModule], context: Context) -> list[Factors]:
    formats = [one for some in plugin_manager().hook.moelora_adapter_formats() for one in some]
    factors: list[Factors] = []
    for module in modules:
        if module.magnitude is not None and module.magnitude.shape != module.b.shape[-2:-1]:
            raise AdapterError(
                f"{module.describe()} has DoRA of shape {tuple(module.magnitude.shape)}, where "
                "each row of B needs one value. Save the adapter again, whole."
            )
    for reader in formats:
        claimed: list[SavedModule] = []
        left: list[SavedModule] = []
        for module in modules:
            (claimed if reader.claims(module) else left).append(module)
        read = reader.read(claimed, context) if claimed else []
        if context.config.uses_dora and any(one.magnitudes is None for one in read):
            raise AdapterError(
                f"{claimed[0].name!r} has DoRA, which moelora reads only with one module for "
                f"each expert. {MERGE}"
            )
        factors += read
        modules = left
    for module in modules:
        if module.a is ABSENT or module.b is ABSENT:
            raise half_a_module(module)
        raise AdapterError(
            f"{module.describe()} is in no layout that moelora reads. Save the adapter with PEFT."
        )
    _check_factors(factors, context.geometry)
    return factors
