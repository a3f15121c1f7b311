"""`moelora tune` for SGLang, in Triton's interpreter, and an engine on what it wrote."""

import json
from dataclasses import replace

import pytest
import torch
from parity import Toy, assert_matches_peft
from sglang_engine import start

from moelora_kernels.moe.layer import LayerShape
from moelora_plugin.cli import main
from moelora_plugin.commands.tune.session import make_rig
from moelora_plugin.tuning import plan_rule
from moelora_plugin.tuning.query import Card, PlanQuery

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles here")


@pytest.mark.parametrize("weights", ["plain", "fp8", "fp8_block"])
def test_the_rig_tells_right_from_wrong(weights, monkeypatch):
    # The interpreter's cast to FP8 has three times the error of a GPU's.
    monkeypatch.setattr("moelora_plugin.commands.tune.trial_layer._FP8_TOLERANCE", 0.25)
    device, shape = torch.device("cpu"), LayerShape(3, 2, 256, 256, torch.float16, weights=weights)
    rig = make_rig(query := PlanQuery(shape, 4, 8, Card.of(device)), device, "sglang")
    trials = [(None, plan(query)) for plan in (plan_rule.fused_plan, plan_rule.gemv_plan)]
    assert all(rig.is_right(4, trial) for trial in trials)
    rig._base = replace(rig._base, down=rig._base.down.roll(1, 0))
    assert not any(rig.is_right(4, trial) for trial in trials)


def test_the_engine_serves_with_what_was_tuned(tmp_path, monkeypatch, capsys):
    toy, configs = Toy("qwen3_moe", tmp_path), tmp_path / "configs"
    monkeypatch.setenv("MOELORA_CONFIG_DIR", str(configs))
    flags = "--tokens 1 16 --minutes 0.3 --dtype float16 --max-lora-rank 8 --json"
    assert main(["tune", toy.path, *flags.split()]) == 0
    (outcome,) = json.loads(capsys.readouterr().out)
    assert outcome["host_folder"] is None and outcome["entries"]
    assert not any(entry.get("staged") for entry in outcome["entries"].values())

    options = {"lora_paths": {"fused": toy.adapter_path("fused")}, "max_lora_rank": 8}
    variables = {"MOELORA_CONFIG_DIR": str(configs)}
    with start(toy.path, tmp_path, "interpret", variables, **options) as engine:
        assert outcome["path"] in engine.log.read_text()
        assert_matches_peft(engine, [toy.case("fused"), toy.case(None)])
