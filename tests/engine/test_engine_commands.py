"""The adapter commands against real engines."""

import dataclasses
import json
import shutil

import pytest
import torch
from parity import assert_matches_peft
from peft import LoraConfig, get_peft_model

from moelora_plugin.cli import main
from moelora_plugin.commands.verify import steps
from moelora_plugin.commands.verify.engine import Scores


@pytest.fixture
def verify(monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("MOELORA_CPU", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def run(toy, path, *flags):
        capsys.readouterr()
        status = main(["verify", str(path), "--model", toy.path, *flags])
        output, errors = capsys.readouterr()
        assert output, errors
        return status, json.loads(output) if "--json" in flags else output

    return run


def test_verify_passes_a_right_engine_and_fails_wrong_ones(verify, toys, mocker, tmp_path):
    toy, engine = toys("qwen3_moe"), mocker.spy(steps, "engine_scores")
    path = toy.adapter_path("rank_32")
    status, report = verify(toy, path, "--json")
    print(report)
    assert (status, report["reference"], report["dtype"]) == (0, "peft", "float16")
    assert max(report["distance"], report["noise_floor"]) < 0.005 < 0.1 < report["effect"]
    means = report["mean_logprob"]
    assert means["engine"] == pytest.approx(means["reference"], abs=0.01)

    # The same scores, held against a file that means something else.
    served = engine.spy_return
    mocker.patch.object(steps, "engine_scores", return_value=served)
    config = shutil.copytree(path, tmp_path / "grouped") / "adapter_config.json"
    fields = json.loads(config.read_text()) | {"lora_B_layout": "grouped_by_expert"}
    config.write_text(json.dumps(fields))
    status, report = verify(toy, config, "--json")
    assert (status, report["reference"]) == (1, "merged")

    steps.engine_scores.return_value = Scores(served.base, served.base)
    status, text = verify(toy, path)
    assert (status, "FAILED: The engine does not apply" in text) == (1, True)


@pytest.mark.gpu
def test_verify_on_the_gpu(verify, toys, monkeypatch):
    monkeypatch.delenv("MOELORA_CPU")
    toy = toys("qwen3_moe")
    status, report = verify(toy, toy.adapter_path("all_linear"), "--json")
    print(report)
    assert (status, report["device"]) == (0, torch.cuda.get_device_name())
    assert report["effect"] > 10 * report["distance"]


@pytest.mark.full_matrix
def test_verify_turns_off_latent_attention_for_kv_b_proj(verify, toys):
    toy = toys("deepseek_v3")
    status, report = verify(toy, toy.adapter_path("all_linear"), "--json")
    assert (status, report["reference"]) == (0, "peft")
    assert report["effect"] > 10 * report["distance"]


@pytest.mark.full_matrix
def test_verify_says_when_it_does_not_check_the_reading(verify, toys):
    toy = toys("mixtral")
    status, text = verify(toy, toy.adapter_path("per_expert"))
    print(text)
    assert (status, "checks the engine, but not the reading" in text) == (0, True)


@pytest.mark.full_matrix
def test_verify_serves_lora_on_the_embeddings_and_the_head(verify, toys, tmp_path):
    toy, targets = toys("qwen3_moe"), ["embed_tokens", "lm_head"]
    torch.manual_seed(0)
    base = type(toy.model(None)).from_pretrained(toy.path, dtype=torch.float32)
    config = LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False)
    get_peft_model(base, config).save_pretrained(tmp_path)
    status, report = verify(toy, tmp_path, "--json")
    print(report)
    assert (status, report["reference"]) == (0, "peft")
    assert report["effect"] > 0.1


@pytest.mark.full_matrix
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe"])
def test_stock_vllm_serves_per_expert_output(start, toys, tmp_path, family):
    toy, cases = toys(family), []
    for name in ("fused_with_attention", "per_expert_sparse"):
        output = str(tmp_path / name)
        call = ["convert", toy.adapter_path(name), output, "--to", "per-expert"]
        assert main([*call, "--model", toy.path]) == 0
        cases.append(dataclasses.replace(toy.case(name), path=output))
    with start(toy, "interpret", selected=False) as engine:
        assert_matches_peft(engine, cases)
