"""What import-linter's contracts in pyproject.toml cannot hold."""

import ast
import graphlib
import importlib
import re
import sys
from pathlib import Path

import grimp
import pytest

from moelora_plugin.compat import matrix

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


def test_only_the_version_modules_compare_releases_of_vllm():
    folder = ROOT / "patches/moelora_patches/vllm"
    asking = {path.parent.name for path in folder.rglob("*.py") if "since(" in path.read_text()}
    assert asking == {"versions"}


def serving_modules():
    folders = (ROOT / "patches/moelora_patches" / name for name in ("vllm", "layout_probe"))
    paths = (path for folder in folders for path in folder.rglob("*.py"))
    return [path for path in paths if not {"cpu", "drivers"} & set(path.parts)]


def names_taken_from_the_host(tree):
    """Those that it imports, and the private or optional attributes that it touches."""
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(module=module) if module.partition(".")[0] == "vllm":
                yield from (alias.name for alias in node.names)
            case ast.Call(func=ast.Name("getattr" | "hasattr"), args=[_, ast.Constant(name), *_]):
                yield name
            case ast.Attribute(value=owner, attr=name) if re.match("_[a-zA-Z]", name):
                yield from [] if ast.unparse(owner) in ("self", "super()") else [name]


def test_what_serving_takes_from_vllm_is_a_declared_target():
    declared = {
        word
        for row in matrix.load("vllm").ranges
        for target in importlib.import_module(row.patch_module).TARGETS
        for word in re.split("[.:]", target.path)
    }
    of_torch = {
        "_buffers",
        "_cdata",
        "_modules",
        "_parameters",
        "_to_copy",
        "value",
        "weight",
        "__dict__",
    }
    # Each is set by a few models alone, and on no class that all of them share.
    of_models = {"get_expert_mapping", "hf_to_vllm_mapper", "logits_processor", "model_type"}
    of_models |= {
        "embed_scale",
        "tie_word_embeddings",
        "lora_packed_modules",
        "padding_size",
        "runner",
        "weight_scale_inv",
    }
    trees = [ast.parse(path.read_bytes()) for path in serving_modules()]
    used = {name for tree in trees for name in names_taken_from_the_host(tree)}
    assert len(used) > 80
    ours = {name for name in used if name.lstrip("_").startswith("moelora")} | {"linear_names"}
    ours |= {"gathered", "has_met_other_ids"}
    ours |= {"lora_embeddings", "__func__"}  # of RL frameworks' requests, and of methods
    assert " ".join(sorted(used - declared - of_torch - of_models - ours)) == ""


def test_no_modules_import_each_other():
    graph = grimp.build_graph("moelora_plugin", "moelora_kernels", cache_dir=None)
    imported = {one: graph.find_modules_directly_imported_by(one) for one in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imported).static_order())) > 100
