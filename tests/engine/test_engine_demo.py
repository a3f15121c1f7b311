"""`moelora demo`, as a user runs it, and its verdict."""

import json
import math
import sys

import pytest
from hosts import GPU
from launching import TIMEOUT_SECONDS, end, launch, tail

from moelora_plugin.cli import main
from moelora_plugin.commands.demo.report import Answer, Report


@pytest.mark.parametrize("mode", ["torch", GPU])
def test_each_adapter_does_its_own_task(tmp_path, mode):
    log = tmp_path / "demo.log"
    process = launch(["-m", "moelora_plugin.cli", "demo", "--json"], mode, log, {"MOELORA": ""})
    try:
        assert process.wait(TIMEOUT_SECONDS) == 0, tail(log)
    finally:
        end(process)
    output = log.read_text()
    print(output)
    report, _ = json.JSONDecoder().raw_decode(output, output.index('{\n  "device"'))
    assert ("CPU" in report["device"]) == (mode == "torch")
    assert report["moelora_layers"] == report["moe_layers"] == 2
    leet = str.maketrans("aeiost", "431057")
    tasks = {"base": str, "shout": str.upper, "leet": lambda word: word.translate(leet)}
    assert {answer["model"] for answer in report["answers"]} == set(tasks)
    for answer in report["answers"]:
        assert answer["output"] == tasks[answer["model"]](answer["prompt"])


@pytest.mark.parametrize(
    ("moelora_layers", "distance", "status", "verdict"),
    [
        (2, 0.01, 0, "OK"),
        (2, 0.03, 1, "over 0.02"),
        (2, math.nan, 1, "over 0.02"),
        (0, 0.01, 1, "served 0 of 2"),
    ],
)
def test_exit_status_follows_the_verdict(
    monkeypatch, capsys, moelora_layers, distance, status, verdict
):
    report = Report("the CPU", 2, moelora_layers, [Answer("base", "word", "word", distance)])
    monkeypatch.setattr("moelora_plugin.commands.demo.steps.run_demo", lambda _: report)
    assert main(["demo"]) == status
    assert verdict in capsys.readouterr().out


@pytest.mark.parametrize(("package", "extra"), [("vllm", "vllm"), ("peft", "tools")])
def test_a_missing_package_gets_one_sentence(monkeypatch, capsys, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    assert main(["demo"]) == 2
    (sentence,) = capsys.readouterr().err.splitlines()
    assert f'pip install ".[{extra}]"' in sentence
