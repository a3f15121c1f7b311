"""The entry points, and what they do to the real host."""

import logging
import os
import subprocess
import sys

import pytest

from moelora_patches.vllm.versions import release, v0_24
from moelora_plugin import compat, settings
from moelora_plugin.cli import main
from moelora_plugin.entry import register_sglang, register_vllm
from moelora_plugin.errors import SetupError
from moelora_plugin.registry import plugin_manager

RUN_ENTRY_POINTS = """
import os, sys
from importlib.metadata import entry_points

before = dict(os.environ)
for group in ("vllm.platform_plugins", "vllm.general_plugins", "sglang.srt.plugins"):
    assert entry_points(group=group)["moelora"].load()() is None
assert dict(os.environ) == before
heavy = {"torch", "triton", "vllm", "moelora_patches"} & set(sys.modules)
assert not heavy, heavy
"""
THIRD_PARTY = """
from moelora_plugin.hookspecs import hookimpl

class Layer:
    pass

@hookimpl
def moelora_layer_classes(host):
    return [Layer]
"""


@pytest.fixture
def host(monkeypatch):
    """vLLM unpatched, with moelora selected and no hooks loaded yet."""
    import vllm.lora.utils

    def reset():
        v0_24.undo()
        plugin_manager.cache_clear()

    monkeypatch.setenv("MOELORA", "1")
    monkeypatch.delenv(settings.OPT_IN, raising=False)
    reset()
    yield vllm
    reset()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution first on the path, with `source` as its `moelora` entry point."""

    def install_distribution(name, version="1.0", source=None):
        info = tmp_path / f"{name}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        if source:
            (tmp_path / f"{name}.py").write_text(source)
            (info / "entry_points.txt").write_text(f"[moelora]\n{name} = {name}\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield install_distribution
    sys.modules.pop("third_party", None)


def host_symbols():
    """What each target's owner itself holds, so that an inherited method left behind shows."""
    places = [one.locate() for one in release.present(v0_24.TARGETS) if not one.is_source_only]
    return {(owner, name): vars(owner).get(name) for owner, name in places}


@pytest.mark.parametrize("variables", [{}, {"MOELORA": "0", "VLLM_PLUGINS": "moelora"}])
def test_unselected_entry_points_import_nothing_heavy_and_set_no_variable(variables):
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("MOELORA", "VLLM_PLUGINS"))}
    done = subprocess.run(
        [sys.executable, "-c", RUN_ENTRY_POINTS],
        env=clean | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


def test_unselected_it_changes_no_host_symbol(host, monkeypatch):
    before = host_symbols()
    monkeypatch.setenv("MOELORA", "0")
    monkeypatch.setenv("VLLM_PLUGINS", "moelora")
    register_vllm()
    assert host_symbols() == before


def test_registering_twice_patches_once_and_undo_restores_the_host(host):
    stock = host_symbols()
    register_vllm()
    patched = host_symbols()
    assert patched != stock
    register_vllm()
    assert host_symbols() == patched
    v0_24.undo()
    assert host_symbols() == stock


@pytest.mark.parametrize("version", ["0.35.0", "0.35.2+cu129", "0.35.0rc1", "0.35.1.dev7+g1a2b"])
def test_builds_of_a_supported_release_get_its_patches(version):
    assert compat.patch_module_for("vllm", version) == v0_24.__name__


@pytest.mark.parametrize("version", ["0.6.0", "9.0.0", "dev"])
def test_an_unsupported_host_stops_with_the_remedy_and_is_not_patched(host, install, version):
    before = host_symbols()
    install("vllm", version)
    with pytest.raises(SetupError, match=f"{version} is installed. Install vllm==.*MOELORA=0"):
        register_vllm()
    assert host_symbols() == before


@pytest.mark.parametrize(
    ("version", "opt_in", "warning"),
    [
        ("0.35.0+cu129", "0", None),
        ("0.35.9", "0", "has not been tested on vllm 0.35.9"),
        ("9.0.0", "1", "does not support vllm 9.0.0"),
    ],
)
def test_a_host_that_is_not_tested_is_patched_with_a_warning(
    host, install, monkeypatch, caplog, version, opt_in, warning
):
    before = host_symbols()
    install("vllm", version)
    monkeypatch.setenv(settings.OPT_IN, opt_in)
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [caplog.handler])
    register_vllm()
    assert host_symbols() != before
    ours = {record.message for record in caplog.records if record.name == "vllm.moelora"}
    assert [warning in message for message in ours] == ([True] if warning else [])


@pytest.mark.parametrize("call", [["tune", "a-model"], ["bench", "layer"], ["bench", "engine"]])
def test_commands_that_need_a_later_host_say_so(install, monkeypatch, capsys, call):
    monkeypatch.setenv("MOELORA_CPU", "0")  # or this process would be set up for that release
    install("vllm", "0.22.1")
    assert main(call) == 2
    assert "or later, but 0.22.1 is installed" in capsys.readouterr().err


def test_a_failure_on_sglang_is_not_one_that_it_would_only_log(install, monkeypatch):
    install("sglang", "0.4.0")
    monkeypatch.setenv("MOELORA", "1")
    monkeypatch.delenv(settings.OPT_IN, raising=False)
    with pytest.raises(SystemExit, match=r"0\.4\.0 is installed\. Install sglang=="):
        register_sglang()


def test_an_import_that_fails_late_takes_the_earlier_patches_back(host, monkeypatch):
    before = host_symbols()
    monkeypatch.delattr("moelora_patches.vllm.frontend.metrics", raising=False)
    monkeypatch.delitem(sys.modules, "moelora_patches.vllm.frontend.metrics", raising=False)
    monkeypatch.setitem(sys.modules, "prometheus_client.core", None)
    with pytest.raises(SetupError, match=r"prometheus_client\.core.*MOELORA=0"):
        register_vllm()
    assert host_symbols() == before


@pytest.mark.parametrize("fault", ["is missing", "has no parameter"])
def test_a_changed_target_stops_with_the_remedy_and_nothing_is_patched(host, monkeypatch, fault):
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    before = host_symbols()
    with monkeypatch.context() as changed:
        if fault == "is missing":
            changed.delattr(TritonExperts, "moe_sum")
        else:
            changed.setattr(TritonExperts, "moe_sum", lambda self, rows, total: None)
        with pytest.raises(SetupError, match=f"moe_sum {fault}.*Install vllm==.*MOELORA=0"):
            register_vllm()
    assert host_symbols() == before


def test_the_compile_cache_key_follows_the_layers_in_use(host, install):
    stock = host.envs.compile_factors()
    register_vllm()
    ours = host.envs.compile_factors()
    assert ours != stock

    v0_24.undo()
    plugin_manager.cache_clear()
    install("third_party", source=THIRD_PARTY)
    register_vllm()
    assert host.envs.compile_factors() not in (stock, ours)


def test_a_third_party_layer_comes_before_ours_and_ours_before_stock(host, install):
    install("third_party", source=THIRD_PARTY)
    register_vllm()
    packages = [one.__module__.partition(".")[0] for one in host.lora.utils._all_lora_classes]
    assert list(dict.fromkeys(packages)) == ["third_party", "moelora_patches", "vllm"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import a_missing_dependency", "a_missing_dependency"),
        (THIRD_PARTY.replace("layer_classes", "layers"), "moelora_layers"),
        (THIRD_PARTY.replace("(host)", "(engine)"), "engine"),
        (THIRD_PARTY.replace("return ", "return 1 / 0 and "), "ZeroDivisionError"),
    ],
    ids=["import", "hook name", "hook parameter", "hook call"],
)
def test_a_broken_third_party_stops_the_start(host, install, source, cause):
    before = host_symbols()
    install("third_party", source=source)
    with pytest.raises(SetupError, match=f"(?s){cause}.*Repair or uninstall"):
        register_vllm()
    assert host_symbols() == before
