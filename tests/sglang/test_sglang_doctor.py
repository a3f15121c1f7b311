"""`moelora doctor` and the quick check beside SGLang, and no vLLM."""

import importlib.util
import json
import os
from pathlib import Path

from moelora_patches.sglang.versions.v0_5 import TARGETS
from moelora_plugin.cli import main
from moelora_plugin.commands.compat import wheel_targets


def test_it_finds_the_host_and_patches_it(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("cpu_host")), prepend=os.pathsep)
    monkeypatch.setenv("SGLANG_USE_CPU_ENGINE", "1")
    monkeypatch.setenv("SGLANG_PLUGINS", "another")
    monkeypatch.setenv("MOELORA", "1")
    assert main(["doctor", "--json"]) == 1
    found = {one["check"]: one for one in json.loads(capsys.readouterr().out)["findings"]}
    assert [found[name]["status"] for name in ("plugin", "patch module", "seams")] == ["ok"] * 3
    assert found["SGLANG_PLUGINS"]["status"] == "fault"
    assert "sglang" in found["host"]["message"].lower()


def test_the_quick_check_finds_the_targets_in_the_source():
    site = Path(importlib.util.find_spec("sglang").origin).parents[1]
    assert not wheel_targets.faults(
        site, "sglang", [t for t in TARGETS if not (t.since or t.before)]
    )
