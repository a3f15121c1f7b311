"""`moelora demo` beside SGLang. Its engine runs without the tests' plugin."""

import json

from moelora_plugin.cli import main


def test_each_adapter_does_its_own_task(monkeypatch, capsys):
    monkeypatch.setenv("MOELORA_CPU", "1")
    status = main(["demo", "--host", "sglang", "--json"])
    print(report := json.loads(capsys.readouterr().out))
    assert status == 0 and report["host"] == "sglang"
    assert report["moelora_layers"] == report["moe_layers"] == 2
    leet = str.maketrans("aeiost", "431057")
    tasks = {"base": str, "shout": str.upper, "leet": lambda word: word.translate(leet)}
    assert {answer["model"] for answer in report["answers"]} == set(tasks)
    for answer in report["answers"]:
        assert answer["output"] == tasks[answer["model"]](answer["prompt"])
