"""A mistake in a call gets one line with the remedy, and status 2."""

import json
import subprocess
import sys

import pytest
import tool_adapters as adapters
from tool_models import save_config, tiny_model


@pytest.fixture
def _in_a_folder_of_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_config(model := tiny_model("qwen3_moe"), tmp_path)
    adapters.uneven_adapter(model, tmp_path / "in")
    remote = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    configs = {"remote": json.dumps(remote), "broken": "{", "vision": '{"model_type": "vit"}'}
    for name, text in configs.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(text)
    (tmp_path / "remote/custom.py").write_text("raise SystemExit('remote code ran')")


@pytest.mark.usefixtures("_in_a_folder_of_inputs")
@pytest.mark.parametrize(
    ("call", "absent", "remedy"),
    [
        ("inspect nowhere", None, "Give the folder"),
        ("inspect in --model ./nowhere", None, "no config.json"),
        ("inspect in --model nobody/nothing", None, "Give --model"),
        ("inspect in --model broken", None, "Give --model"),
        ("inspect in --model vision", None, "Give --model"),
        ("inspect in --model remote", None, "without remote code"),
        ("inspect in --max-expert-lora-rank 32", None, "at most --max-lora-rank"),
        ("inspect in --model base", "transformers", ".[tools]"),
        ("convert in out --to fused", "transformers", ".[tools]"),
        ("verify in --model base", "peft", ".[tools]"),
        ("verify in --model base", "vllm", ".[vllm]"),
        ("verify in --model base --host sglang", "sglang", ".[sglang]"),
        ("verify in --model base", None, "tokenizer"),
        ("verify in --model base --prompts nowhere", None, "Give --prompts"),
        ("verify in", None, "--model"),
        ("tune ./nowhere", None, "Give `moelora tune` the model's folder"),
        ("tune broken", None, "Give `moelora tune` the folder or hub id"),
        ("tune vision", None, "Give `moelora tune` the adapter's base model"),
        ("compat latest", None, "give a version"),
        ("compat vllm.whl", None, "original file name"),
        ("compat vllm-0.35.0-py3-none-any.whl", None, "no vLLM wheel"),
        ("compat --checkout in", None, "give --checkout"),
        ("compat --quick --gpu", None, "drop the flags"),
        ("compat --tables 0.35.0", None, "name none"),
        ("compat --cache-dir broken/config.json/below", None, "give --cache-dir"),
        ("compat --quick", "griffe", ".[compat]"),
        ("compat", "uv", ".[compat]"),
    ],
)
def test_one_line(moelora, monkeypatch, call, absent, remedy):
    if absent:
        monkeypatch.setitem(sys.modules, absent, None)
    status, output, message = moelora(*call.split())
    assert (status, output, len(message.splitlines())) == (2, "", 1)
    assert remedy in message


@pytest.mark.parametrize("command", ["inspect", "convert", "verify", "doctor", "compat"])
def test_help_has_an_example_and_imports_no_torch(command):
    call = [sys.executable, "-X", "importtime", "-m", "moelora_plugin.cli", command, "--help"]
    finished = subprocess.run(call, capture_output=True, text=True, check=True)
    assert f"example: moelora {command}" in finished.stdout
    assert "torch" not in finished.stderr.split()
