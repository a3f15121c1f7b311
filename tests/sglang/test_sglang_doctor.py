"""`moelora doctor` beside SGLang, and no vLLM."""

import json
import os
from pathlib import Path

from moelora_plugin.cli import main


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
