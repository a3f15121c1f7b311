"""Look for patch targets in a package's source, without running any of it."""

import functools
import gc
import logging
import operator
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import griffe

from moelora_plugin.commands.compat.releases import UnavailableError


class PatchTarget(Protocol):
    path: str
    parameters: tuple[str, ...]
    is_source_only: bool


def mark_packages(root: Path) -> None:
    """griffe skips folders with no __init__.py, which Python imports all the same."""
    for module in list(root.rglob("*.py")):
        for folder in module.relative_to(root).parents[:-1]:
            (root / folder / "__init__.py").touch()


class _Finder(griffe.ModuleFinder):
    """Leaves out the models that no target names, which are most of a host's source."""

    def __init__(self, folder: Path, targets: Sequence[PatchTarget]) -> None:
        super().__init__([folder])
        self._named = {target.path.partition(":")[0] for target in targets}

    def submodules(self, module: griffe.Module) -> list[tuple[tuple[str, ...], Path]]:
        def is_needed(parts: tuple[str, ...]) -> bool:
            name = ".".join((module.path, *parts))
            is_model = "models" in parts[:-1]
            return not is_model or any(f"{one}.".startswith(f"{name}.") for one in self._named)

        return [found for found in super().submodules(module) if is_needed(found[0])]


def faults(folder: Path, package: str, targets: Sequence[PatchTarget]) -> list[str]:
    """`folder` holds `package`. Follows re-exports and inheritance within that package."""
    if not (targets := [one for one in targets if one.path.startswith(package)]):
        return []
    if not (folder / package / "__init__.py").is_file():
        raise UnavailableError(f"The wheel holds no package {package}.")
    logging.getLogger("griffe").setLevel(logging.CRITICAL)  # it remarks on unrelated modules
    # With inspection, griffe would import the modules that it cannot parse.
    loader = griffe.GriffeLoader(search_paths=[folder], allow_inspection=False)
    loader.finder = _Finder(folder, targets)
    with _collector_paused():
        loader.load(package, try_relative_path=False)
        loader.expand_wildcards(loader.modules_collection[package], external=False)
    return [fault for target in targets if (fault := _fault(loader.modules_collection, target))]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """griffe keeps all that it builds, so collections take much time and free nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _fault(modules: griffe.ModulesCollection, target: PatchTarget) -> str | None:
    module, _, dotted = target.path.partition(":")
    try:
        *owners, name = dotted.split(".")
        owner = functools.reduce(operator.getitem, owners, modules[module])
        if target.is_source_only and owner.is_class and _is_on_instances(owner, name):
            return None
        symbol = owner[name]
        if not _exists_at_import(owner, symbol):
            return f"{target.path} is missing"
        if symbol.is_alias and symbol.target_path.partition(".")[0] in modules:
            symbol = symbol.final_target  # raises if it is imported from where it no longer is
        if not target.parameters:
            return None
        if symbol.is_attribute:
            return f"{target.path} is assigned, so its parameters cannot be read from the source"
        present = symbol.parameters
    except (KeyError, griffe.AliasResolutionError, griffe.CyclicAliasError):
        return f"{target.path} is missing"
    absent = [name for name in target.parameters if name not in present]
    return f"{target.path} has no parameter {', '.join(absent)}" if absent else None


def _is_on_instances(kind: Any, name: str) -> bool:
    """griffe lists only what `__init__` sets, and hosts set attributes in any method."""
    return name in kind.all_members or any(
        re.search(rf"\bself\.{name}\b", one.source) for one in (kind, *kind.mro())
    )


def _exists_at_import(owner: Any, symbol: Any) -> bool:
    """griffe also lists what only instances have, and what only type checkers see."""
    if owner.is_class:
        return symbol.labels != {"instance-attribute"}
    # vllm.envs declares its variables for type checkers, and serves them from __getattr__.
    return symbol.runtime or "__getattr__" in owner.members
