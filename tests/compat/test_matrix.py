"""compat_matrix.yaml, and what follows from it."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from moelora_plugin import cli, compat, settings
from moelora_plugin.compat import Standing, matrix
from moelora_plugin.errors import SetupError

ROOT = Path(__file__).parents[2]
DECLARED = matrix.load("vllm")
TWO_RANGES = [
    matrix.HostRange(">=0.20.0,<0.23", "old", [], {"0.22.1": matrix.Devices(cpu="yes")}),
    matrix.HostRange(">=0.35.0,<0.36", "new", [], {"0.35.0": matrix.Devices(cpu="yes")}),
]
READ_TARGETS = """
import importlib, sys
sys.modules["vllm"] = None
assert importlib.import_module(sys.argv[1]).TARGETS
"""


@pytest.mark.parametrize("page", ["README.md", "docs/sglang.md"])
def test_the_docs_hold_the_tables(page, capsys):
    text = (ROOT / page).read_text()
    shown = re.search(r"<!-- (moelora compat .*?) -->\n(.*)\n<!-- end -->", text, re.DOTALL)
    assert cli.main(shown[1].split()[1:]) == 0
    assert shown[2].strip() == capsys.readouterr().out.strip(), f"paste in `{shown[1]}`"


def test_the_docs_name_each_frameworks_tested_version():
    page = (ROOT / "docs/rl.md").read_text()
    for one in DECLARED.frameworks:
        assert f"| {one.name} {one.packages[0].partition('==')[2]} |" in page


@pytest.mark.parametrize("host", settings.HOSTS)
def test_a_hosts_extra_installs_the_newest_tested_release(host):
    assert f'"{host}=={matrix.load(host).tested[-1]}"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("row", DECLARED.ranges, ids=lambda row: row.versions)
def test_a_range_holds_its_tested_versions_and_its_targets_need_no_host(row):
    assert row.tested
    for version in row.tested:
        assert [one for one in DECLARED.ranges if version in SpecifierSet(one.versions)] == [row]
    assert callable(importlib.import_module(row.patch_module).apply)
    subprocess.run([sys.executable, "-c", READ_TARGETS, row.patch_module], check=True)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_families_and_layouts_name_only_versions_that_ran_on_that_device(device):
    tested = [pair for row in DECLARED.ranges for pair in row.tested.items()]
    ran = {version for version, devices in tested if getattr(devices, device)}
    for row in DECLARED.families + DECLARED.layouts:
        assert set(getattr(row, device)) <= ran, row.name


def test_every_tested_family_is_in_an_engine_test():
    sources = "".join(path.read_text() for path in ROOT.glob("tests/engine/test_engine_*.py"))
    tested = [row.model_type for row in DECLARED.families if row.cpu or row.gpu]
    assert [name for name in tested if f'"{name}"' not in sources] == []


@pytest.mark.parametrize(
    ("version", "standing", "module"),
    [
        ("0.35.0", Standing.TESTED, "new"),
        ("0.35.0+cu129", Standing.TESTED, "new"),
        ("0.22.1", Standing.TESTED, "old"),
        ("0.35.1", Standing.UNTESTED, "new"),
        ("0.35.0rc1", Standing.UNTESTED, "new"),
        ("0.35.0.post1", Standing.UNTESTED, "new"),
        ("0.35.1rc1.dev7+g1a2b", Standing.UNTESTED, "new"),
        ("0.36.0.dev1", Standing.UNSUPPORTED, "new"),
        ("0.23.0", Standing.UNSUPPORTED, "old"),
        ("0.6.0", Standing.UNSUPPORTED, "old"),
        ("0.1.dev9000+g1a2b", Standing.UNSUPPORTED, "new"),
        ("dev", Standing.UNSUPPORTED, "new"),
    ],
)
def test_versions_resolve(version, standing, module):
    found = compat.match(TWO_RANGES, version)
    assert (found.standing, found.range.patch_module) == (standing, module)


def test_a_mistyped_opt_in_is_refused(monkeypatch):
    monkeypatch.setenv(settings.OPT_IN, "please")
    with pytest.raises(SetupError, match=f"{settings.OPT_IN}='please'.*1 or 0"):
        compat.patch_module_for("vllm", DECLARED.tested[-1])
