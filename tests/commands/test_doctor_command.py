"""`moelora doctor`, on faults that are really there."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from changed_host import RENAMED, with_a_renamed_method

from moelora_plugin import compat, settings
from moelora_plugin.commands.doctor import device, host, tuned_configs, variables


@pytest.fixture(autouse=True)
def _selected_on_the_cpu(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("MOELORA", "VLLM_PLUGINS"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MOELORA", "1")
    monkeypatch.setenv("MOELORA_CPU", "1")
    monkeypatch.setenv("MOELORA_CONFIG_DIR", str(tmp_path / "configs"))


def first_on_the_path(monkeypatch, folder):
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def findings(moelora, status):
    outcome = moelora("doctor", "--json")
    report = json.loads(outcome.out)
    assert (outcome.status, report["ok"]) == (status, not status)
    return report["findings"]


def faults(moelora):
    return {
        one["check"]: one["message"] for one in findings(moelora, 1) if one["status"] == "fault"
    }


@pytest.mark.slow
def test_a_sound_installation(moelora):
    statuses = {one["check"]: one["status"] for one in findings(moelora, 0)}
    for check in ("settings", "VLLM_PLUGINS", "plugin", "patch module", "seams", "tuned configs"):
        assert statuses[check] == "ok"


@pytest.mark.slow
def test_a_renamed_target(moelora, monkeypatch, tmp_path):
    first_on_the_path(monkeypatch, with_a_renamed_method(tmp_path / "host"))
    ((check, message),) = faults(moelora).items()
    assert check == "seams" and f"{RENAMED} is missing" in message and "Install vllm==" in message


def test_a_host_that_fails_to_import(monkeypatch, tmp_path):
    (tmp_path / "vllm.py").write_text("raise ImportError('libcudart.so.13 is absent')")
    first_on_the_path(monkeypatch, tmp_path)
    finding = host.check_targets(has_gpu=False)
    assert finding.status == "fault" and "libcudart.so.13 is absent). Reinstall" in finding.message


def test_every_fault_is_reported_at_once(moelora, monkeypatch, tmp_path):
    for name, version in (("vllm", "0.6.0"), ("moelora", "0.0.1")):  # with no entry points
        (info := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MOELORA_POOL_GB", "much")
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    found = faults(moelora)
    assert found.keys() == {"settings", "VLLM_PLUGINS", "plugin", "host"}
    assert settings.OPT_IN in found["host"] and "pip install" in found["plugin"]
    status, out, _ = moelora("doctor")
    assert status == 1 and all(message in out for message in found.values())


@pytest.mark.parametrize(
    ("plugins", "is_wanted", "status"),
    [
        ("other,moelora", True, "ok"),
        ("other, moelora", True, "fault"),
        ("", True, "fault"),
        ("other", False, "warning"),
    ],
)
def test_the_list_of_plugins(monkeypatch, plugins, is_wanted, status):
    monkeypatch.setenv("VLLM_PLUGINS", plugins)
    for name in ("MOELORA", "MOELORA_CPU"):
        monkeypatch.setenv(name, str(int(is_wanted)))
    assert variables.check_plugin_list().status == status


@pytest.mark.parametrize("name", ["", "_CPU", "_POOL_GB", "_HOST_GB", "_ALLOW_UNSUPPORTED"])
def test_a_mistyped_variable(monkeypatch, name):
    monkeypatch.setenv(f"MOELORA{name}", "much")
    (finding,) = variables.check_settings()
    assert finding.status == "fault" and f"MOELORA{name}='much'" in finding.message


def test_unselected_is_a_warning(monkeypatch):
    monkeypatch.delenv("MOELORA")
    (finding,) = variables.check_settings()
    assert finding.status == "warning" and "Set MOELORA=1" in finding.message


def test_a_gpu_is_needed_unless_the_cpu_is_chosen(monkeypatch):
    assert (device.check(None).status, device.check("H100").status) == ("ok", "warning")
    monkeypatch.delenv("MOELORA_CPU")
    finding = device.check(None)
    assert finding.status == "fault" and torch.__version__ in finding.message


def test_tuned_configs_that_are_damaged_or_from_another_triton(tmp_path):
    card = "NVIDIA H100 80GB HBM3"
    assert "0 in" in tuned_configs.check(card)[0].message
    shutil.copytree(Path(__file__).parents[1] / "stored" / "tuned-0.2", tmp_path / "configs")
    damaged, stale, *sound = sorted(tmp_path.glob("configs/*/*.json"))
    for path in (stale, *sound):
        triton = "1.0" if path == stale else compat.measured_versions()["triton"]
        path.write_text(json.dumps(json.loads(path.read_text()) | {"versions": {"triton": triton}}))
    damaged.write_text('{"format": 1, "plans": {"1": {}}}')
    first, second = tuned_configs.check(card)
    assert damaged.name in first.message and "Delete it" in first.message
    assert stale.name in second.message and "Triton 1.0" in second.message
    damaged.unlink()
    stale.unlink()
    assert tuned_configs.check(card)[0].message.startswith(f"{len(sound)} in")
    assert tuned_configs.check("Another card")[0].message.startswith("0 in")
