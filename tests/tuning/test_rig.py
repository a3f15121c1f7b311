"""The tuner's real rig, and its command."""

from dataclasses import replace

import pytest
import torch
from test_kernels import small_shape
from test_quantised import fp8_without_a_gpu  # noqa: F401
from transformers import AutoConfig

from moelora_kernels.kernel_set import TRITON
from moelora_kernels.moe.layer import GPT_OSS_SWIGLU, Activation
from moelora_kernels.moe.staged import by_pair
from moelora_plugin.cli import main
from moelora_plugin.commands.config_model import ConfigModel
from moelora_plugin.commands.tune.search import UnusableError
from moelora_plugin.commands.tune.session import make_rig
from moelora_plugin.commands.tune.shapes import layer_shapes
from moelora_plugin.tuning import plan_rule
from moelora_plugin.tuning.query import Card, PlanQuery

BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.fixture
def rig_for(device):
    from moelora_patches.vllm.versions import v0_24

    def make(**changes):
        shape = small_shape(device, **{"experts": 3, "hidden": 64, "width": 32, **changes})
        query = PlanQuery(shape, 4, 8, Card.of(device))
        return make_rig(query, device), query

    yield make
    v0_24.undo()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"activation": GPT_OSS_SWIGLU},
        {"activation": Activation("relu2", False)},
        {"weights": "fp8", "hidden": 256, "width": 256},
        # With no adapter, it takes an op that only CUDA has.
        pytest.param({"weights": "fp8_block", "hidden": 256, "width": 256}, marks=pytest.mark.gpu),
    ],
    ids=["silu", "gpt_oss", "ungated", "fp8", "fp8_block"],
)
def test_right_settings_pass_the_check_and_have_a_time(rig_for, changes):
    rig, query = rig_for(**changes)
    plans = (
        None,
        plan_rule.staged_plan(query),
        plan_rule.fused_plan(query),
        plan_rule.gemv_plan(query),
    )
    trials = [(rig.host_tile(4), plan) for plan in plans]
    rig.prepare(4, trials)
    assert all(rig.is_right(4, trial) for trial in trials)
    assert [time > 0 for time in rig.microseconds(4, trials)] == [True] * 4


def test_one_wrong_token_fails_the_check(rig_for, monkeypatch):
    def spoil_one_token(layer, routing, rows, partials, out, tile):
        total_pairs(layer, routing, rows, partials, out, tile)
        out[-1] *= 1.05

    (rig, query), total_pairs = rig_for(), by_pair.total_pairs
    monkeypatch.setitem(vars(TRITON), "total_pairs", spoil_one_token)
    assert not rig.is_right(4, (rig.host_tile(4), plan_rule.staged_plan(query)))


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda", 0)])
def test_a_tile_too_large_for_the_card_is_unusable(rig_for):
    rig, _ = rig_for()
    own = rig.host_tile(4)
    with pytest.raises(UnusableError):
        rig.microseconds(4, [(replace(own, rows=256, columns=256, depth=256, stages=5), None)])
    assert rig.host_tile(4) == own
    assert rig.is_right(4, (own, None))


def saved_config(folder, family, **fields):
    AutoConfig.for_model(family, num_hidden_layers=2, **fields).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("family", "ranks", "sizes"),
    [
        ("qwen3_moe", 1, (128, 8, 2048, 768, False)),
        ("mixtral", 4, (8, 2, 4096, 3584, False)),
        ("gpt_oss", 1, (128, 4, 2880, 2880, True)),
    ],
)
def test_shapes_from_a_config(tmp_path, family, ranks, sizes):
    (shape,) = layer_shapes(ConfigModel(saved_config(tmp_path, family)), torch.bfloat16, ranks)
    assert (
        shape.experts,
        shape.top_k,
        shape.hidden,
        shape.width,
        shape.activation.interleaved,
    ) == sizes


@pytest.mark.parametrize(
    ("fields", "is_fp8", "kind"),
    [({}, False, "plain"), ({}, True, "fp8"), (BLOCK_FP8, False, "fp8_block")],
)
def test_the_kind_of_weights_from_a_config(tmp_path, fields, is_fp8, kind):
    model = ConfigModel(saved_config(tmp_path, "qwen3_moe", **fields))
    assert [shape.weights for shape in layer_shapes(model, torch.bfloat16, 1, is_fp8)] == [kind]


@pytest.mark.parametrize(
    ("family", "fields", "flags", "words"),
    [
        ("llama", {}, [], "no routed experts"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "awq"}}, [], "quantised"),
        ("qwen3_moe", BLOCK_FP8, ["--tensor-parallel-size", "4"], "no whole blocks"),
        ("qwen3_moe", {}, ["--tensor-parallel-size", "7"], "do not divide"),
        ("qwen3_moe", {}, ["--tokens", "999999999"], "goes up to"),
        ("qwen3_moe", {}, [], "needs the GPU"),
    ],
)
def test_a_mistake_gets_one_sentence(tmp_path, capsys, monkeypatch, family, fields, flags, words):
    monkeypatch.setenv("MOELORA_CPU", "1")
    assert main(["tune", saved_config(tmp_path, family, **fields), *flags]) == 2
    (sentence,) = capsys.readouterr().err.splitlines()
    assert words in sentence
