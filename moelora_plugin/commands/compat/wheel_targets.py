"""Look for patch targets in a package's source, without running any of it."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import griffe

from moelora_plugin.commands.compat.releases import UnavailableError


class PatchTarget(Protocol):
    path: str
    parameters: tuple[str, ...]


def mark_packages(root: Path) -> None:
    """griffe skips folders with no __init__.py, which Python imports all the same."""
    for module in list(root.rglob("*.py")):
        for folder in module.relative_to(root).parents[:-1]:
            (root / folder / "__init__.py").touch()


def faults(folder: Path, package: str, targets: Sequence[PatchTarget]) -> list[str]:
    """`folder` holds `package`. Follows re-exports and inheritance within that package."""
    if not (folder / package / "__init__.py").is_file():
        raise UnavailableError(f"The wheel holds no package {package}.")
    logging.getLogger("griffe").setLevel(logging.CRITICAL)  # it remarks on unrelated modules
    # With inspection, griffe would import the modules that it cannot parse.
    loader = griffe.GriffeLoader(search_paths=[folder], allow_inspection=False, store_source=False)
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
        symbol = modules[module]
        for name in dotted.split("."):
            owner, symbol = symbol, symbol[name]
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


def _exists_at_import(owner: Any, symbol: Any) -> bool:
    """griffe also lists what only instances have, and what only type checkers see."""
    if owner.is_class:
        return symbol.labels != {"instance-attribute"}
    # vllm.envs declares its variables for type checkers, and serves them from __getattr__.
    return symbol.runtime or "__getattr__" in owner.members
