"""Static imports run one way: patches, then the plugin, then the kernels."""

import ast
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ENGINES = {"vllm", "sglang"}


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


def test_the_plugin_imports_neither_patches_nor_an_engine():
    banned = {"moelora_patches", *ENGINES}
    assert not [(file, name) for file, name in imports("moelora_plugin") if name in banned]


def test_patches_import_the_engine_and_both_packages_below():
    assert {"vllm", "moelora_plugin", "moelora_kernels"} <= {name for _, name in imports("patches")}


@pytest.mark.parametrize("folder", ["kernels", "patches"])
def test_source_roots_are_not_packages(folder):
    """As packages they would shadow others: transformers imports one named `kernels`."""
    assert (ROOT / folder / f"moelora_{folder}" / "__init__.py").is_file()
    assert not (ROOT / folder / "__init__.py").exists()
