"""`moelora compat`, on small wheels and a small checkout. One test downloads real wheels."""

import json
import shutil
import sys
import zipfile
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import pytest

from moelora_patches.patching import PatchTarget
from moelora_patches.vllm.versions.release import present
from moelora_plugin import compat
from moelora_plugin.commands.compat import suite, wheel_targets
from moelora_plugin.commands.compat.releases import Release
from moelora_plugin.compat import matrix

HOST = {
    "__init__.py": "raise SystemExit('the host was imported')",
    "unparsed.py": "def (",
    "base.py": """
class Base:
    shared = 1
    def __init__(self):
        self.own = 1
    def load(self, path, *, strict):
        self.late = path
    def save(self, path): ...
""",
    "layers/__init__.py": """
from typing import TYPE_CHECKING
from .linear import Linear as Renamed, Gone
from vllm.layers.functions import *
if TYPE_CHECKING:
    from vllm.base import Base
""",
    "layers/linear.py": """
from dataclasses import dataclass
from typing import Generic
from .. import base
class Linear(base.Base, Generic[T]):
    def save(self, folder): ...
@dataclass
class Error:
    code: int
""",
    "layers/functions.py": "def reduce(tensor): ...\nmade = factory()",
    "envs.py": """
from typing import TYPE_CHECKING
if TYPE_CHECKING:
    LAZY: bool = False
def __getattr__(name): ...
""",
}
ENGINE_TESTS = """
import os, pytest

def test_good():
    assert os.environ["MOELORA_ALLOW_UNSUPPORTED"] == "1" and "MOELORA_CPU" not in os.environ

def test_bad():
    assert False

def test_absent():
    pytest.skip()
"""
# A build backend with no requirements. Its wheel lends the new environment this one's pytest.
BACKEND = f"""
import zipfile

def build_editable(folder, config_settings=None, metadata_directory=None):
    with zipfile.ZipFile(f"{{folder}}/toy-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("toy.pth", {str(Path(pytest.__file__).parents[1])!r})
        wheel.writestr("toy-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: toy\\nVersion: 1")
        wheel.writestr("toy-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr("toy-1.dist-info/RECORD", "")
    return "toy-1-py3-none-any.whl"
"""
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


@pytest.fixture(autouse=True)
def _uv_stays_here(monkeypatch, tmp_path):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setattr("moelora_plugin.commands.compat.environments._GIBIBYTES", 0)


def make_wheel(folder, version):
    path, info = folder / f"vllm-{version}-py3-none-any.whl", f"vllm-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, source in HOST.items():
            wheel.writestr(f"vllm/{name}", source)
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    return path


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "a checkout"
    (folder / "tests/engine").mkdir(parents=True)
    (folder / "tests/engine/test_toy.py").write_text(ENGINE_TESTS)
    (folder / "backend.py").write_text(BACKEND)
    (folder / "pyproject.toml").write_text(PROJECT)
    return folder


def test_targets_are_read_through_exports_and_inheritance(tmp_path):
    zipfile.ZipFile(make_wheel(tmp_path, "0.35.0")).extractall(tmp_path)
    found = [
        PatchTarget("vllm.layers:Renamed.load", ("path", "strict")),
        PatchTarget("vllm.layers:Renamed.shared"),
        PatchTarget("vllm.layers:reduce", ("tensor",)),
        PatchTarget("vllm.layers:TYPE_CHECKING"),
        PatchTarget("vllm.layers.linear:Error", ("code",)),
        PatchTarget("vllm.envs:LAZY"),
        PatchTarget("vllm.layers:Renamed.own", is_source_only=True),
        PatchTarget("vllm.layers:Renamed.late", is_source_only=True),
    ]
    faulty = {
        PatchTarget("vllm.layers:Renamed.save", ("path",)): "has no parameter path",
        PatchTarget("vllm.layers.linear:Error", ("code", "message")): "has no parameter message",
        PatchTarget("vllm.layers:made", ("x",)): "is assigned",
        PatchTarget("vllm.layers:Renamed.own"): "is missing",
        PatchTarget("vllm.layers:Renamed.other"): "is missing",
        PatchTarget("vllm.layers:Renamed.lat", is_source_only=True): "is missing",
        PatchTarget("vllm.layers:Gone"): "is missing",
        PatchTarget("vllm.layers:Base"): "is missing",
        PatchTarget("vllm.envs:OTHER"): "is missing",
        PatchTarget("vllm.unparsed:anything"): "is missing",
        PatchTarget("vllm.nowhere:anything"): "is missing",
    }
    faults = wheel_targets.faults(tmp_path, "vllm", [*found, *faulty])
    assert [fault.partition(",")[0] for fault in faults] == [
        f"{target.path} {words}" for target, words in faulty.items()
    ]


@pytest.mark.slow
def test_the_installed_host_has_every_target_in_its_source():
    module = compat.patch_module_for("vllm", compat.installed_version("vllm"))
    targets = present(import_module(module).TARGETS)
    absent = PatchTarget("vllm.lora.layers:FusedMoEWithLoRA.set_mapping", ("absent",))
    site = distribution("vllm").locate_file("")
    assert not wheel_targets.faults(site, "triton", targets)
    faults = wheel_targets.faults(site, "vllm", [*targets, absent])
    assert faults == [f"{absent.path} has no parameter absent"]


@pytest.mark.download
@pytest.mark.parametrize(
    ("host", "version"),
    [
        *(("vllm", list(row.tested)[-1]) for row in matrix.load("vllm").ranges[:-1]),
        ("sglang", matrix.load("sglang").tested[-1]),
    ],
)
def test_a_release_for_each_other_patch_module_has_every_target(
    moelora, monkeypatch, host, version
):
    monkeypatch.delenv("UV_OFFLINE")
    status, out, err = moelora("compat", "--quick", "--host", host, version)
    assert (status, " OK " in out) == (0, True), out + err


def test_quick_judges_each_release_and_one_that_is_not_there_fails(moelora, tmp_path, monkeypatch):
    wheel = make_wheel(tmp_path, "0.35.7")
    status, out, _ = moelora("compat", "--quick", "--json", "99.0", wheel)
    absent, changed = json.loads(out)["results"]
    assert status == 1
    assert (absent["version"], absent["summary"]) == ("99.0.0", "not available")
    assert changed["declared"] == "untested" and not (absent["passed"] or changed["passed"])
    assert "vllm.lora.utils:_all_lora_classes is missing" in changed["faults"]

    monkeypatch.setattr(f"{changed['patch_module']}.TARGETS", [PatchTarget("vllm.layers:reduce")])
    status, out, _ = moelora("compat", "--quick", wheel)
    assert status == 0 and "OK      1 of 1 patch targets" in out


def test_an_environment_is_built_once_for_each_recipe(moelora, tmp_path, checkout):
    call = ("compat", make_wheel(tmp_path, "9.0.0"), "--checkout", checkout)
    call += ("--cache-dir", tmp_path / "hosts")
    status, out, err = moelora(*call)
    assert status == 1 and "Building" in err
    assert "1 passed, 1 failed, 1 skipped" in out and "test_toy::test_bad" in out
    assert list(tmp_path.glob("hosts/vllm-9.0.0/lib/*/site-packages/vllm/base.py"))

    status, out, err = moelora(*call, "-k", "good")
    assert status == 0 and "Building" not in err

    (checkout / "pyproject.toml").write_text(f"{PROJECT}# changed")
    assert "Building" in moelora(*call, "-k", "good").err


@pytest.mark.parametrize("selection", ["absent", "nothing_has_this_name", "(("])
def test_a_run_in_which_nothing_passed_fails(checkout, selection):
    assert suite.run(Path(sys.executable), checkout, suite.Options(selection, False, False)).faults


@pytest.mark.parametrize(("flag", "remedy"), [("--quick", "TMPDIR"), ("--gpu", "--cache-dir")])
def test_a_full_disk_stops_it_before_any_download(moelora, monkeypatch, tmp_path, flag, remedy):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("moelora_plugin.commands.compat.environments._GIBIBYTES", 12)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**30))
    status, out, err = moelora("compat", flag)
    assert (status, out) == (2, "") and "1.0 GiB free" in err and remedy in err
    assert not (tmp_path / "moelora-hosts").exists()


@pytest.mark.parametrize(
    ("typed", "version"), [("0.34", "0.34.0"), ("v0.35.0", "0.35.0"), ("0.36.0RC1", "0.36.0rc1")]
)
def test_versions_as_people_type_them(typed, version):
    assert Release.named(typed).requirement == f"vllm=={version}"
