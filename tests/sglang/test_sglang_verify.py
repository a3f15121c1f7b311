"""`moelora verify` beside SGLang, and no vLLM. These engines run without the tests' plugin."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from parity import Toy
from peft import LoraConfig, get_peft_model

from moelora_plugin.cli import main
from moelora_plugin.commands.verify import steps
from moelora_plugin.commands.verify.engine import Scores


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return Toy("qwen3_moe", tmp_path_factory.mktemp("toy"))


@pytest.fixture
def verify(monkeypatch, capsys):
    monkeypatch.setenv("MOELORA_CPU", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def run(toy, path, *flags):
        capsys.readouterr()
        status = main(["verify", str(path), "--model", toy.path, *flags])
        return status, *capsys.readouterr()

    return run


def assert_passed(status, output, errors, reference="peft"):
    assert status == 0, output + errors
    report = json.loads(output)
    print(report)
    assert (report["host"], report["reference"]) == ("sglang", reference)
    assert max(report["distance"], report["noise_floor"]) < 0.005 < 0.1 < report["effect"]
    return report


def test_it_passes_a_right_engine_and_fails_a_wrong_one(verify, toy, mocker, tmp_path):
    # Longer than the model's context, and together longer than a chunk of a prefill.
    (prompts := tmp_path / "prompts").write_text("\n".join(f"{c} is it " * 90 for c in "abcdef"))
    call = toy, toy.adapter_path("fused_with_attention"), "--prompts", str(prompts)
    engine = mocker.spy(steps, "engine_scores")
    assert assert_passed(*verify(*call, "--json"))["tokens"] > 1024

    base = engine.spy_return.base
    mocker.patch.object(steps, "engine_scores", return_value=Scores(base, base))
    status, text, _ = verify(*call)
    assert status == 1 and "SGLang with moelora" in text and "FAILED: The engine does not" in text


def test_a_model_that_scales_its_experts_itself(verify, tmp_path):
    """GLM-4 MoE does so off CUDA, and keeps its shared expert apart there."""
    toy = Toy("glm4_moe", tmp_path)
    result = verify(toy, toy.adapter_path("shared_and_routed"), "--host", "sglang", "--json")
    assert_passed(*result, reference="merged")


def test_the_engines_refusal_is_one_line(verify, toy, tmp_path):
    base = type(toy.model(None)).from_pretrained(toy.path, dtype=torch.float32)
    base.model.norm.weight.data[0] = 0
    toy = SimpleNamespace(path=shutil.copytree(toy.path, str(tmp_path / "base")))
    base.save_pretrained(toy.path)
    adapted = get_peft_model(
        base, LoraConfig(target_modules=["q_proj"], modules_to_save=["model.norm"])
    )
    adapted.base_model.model.model.norm.modules_to_save["default"].weight.data += 1
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    status, output, errors = verify(toy, tmp_path)
    assert (status, output) == (1, ""), errors
    assert errors.startswith("moelora: refuses the adapter: ") and "has zeros where" in errors


def test_it_never_scores_the_hosts_own_lora(verify, toy, monkeypatch):
    monkeypatch.setenv("SGLANG_PLUGINS", "another")
    status, _, errors = verify(toy, toy.adapter_path("fused"))
    assert status == 2 and "add moelora to it" in errors
