"""What import-linter's contracts in pyproject.toml cannot hold."""

import ast
import graphlib
import sys
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]


def imports(folder):
    """Each (file, top-level package) imported under `folder`, inside functions too."""
    found = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                modules = [node.module]
            else:
                continue
            found |= {(str(path.relative_to(ROOT)), name.partition(".")[0]) for name in modules}
    assert found, f"no imports under {folder}"
    return found


def test_kernels_import_only_torch_and_triton():
    allowed = {"moelora_kernels", "torch", "triton", *sys.stdlib_module_names}
    assert not [(file, name) for file, name in imports("kernels") if name not in allowed]


@pytest.mark.parametrize("folder", ["kernels", "patches"])
def test_source_roots_are_not_packages(folder):
    """As packages they would shadow others: transformers imports one named `kernels`."""
    assert (ROOT / folder / f"moelora_{folder}" / "__init__.py").is_file()
    assert not (ROOT / folder / "__init__.py").exists()


def test_no_modules_import_each_other():
    graph = grimp.build_graph("moelora_plugin", "moelora_kernels", cache_dir=None)
    imported = {one: graph.find_modules_directly_imported_by(one) for one in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imported).static_order())) > 100
