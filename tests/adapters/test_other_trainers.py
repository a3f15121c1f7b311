"""Trainers whose names, configs or scales are not PEFT's."""

import dataclasses
import json

import pytest
import torch
from reading_back import Loaded
from safetensors.torch import load_file, save_file
from trainers import BRIDGE_FIELDS, PREFIX, Base, fused, per_expert, train

from moelora_plugin.adapters.config.fields import FOR_VLLM_FIELD
from moelora_plugin.adapters.loading import read_adapter
from moelora_plugin.adapters.storage.files import read_saved
from moelora_plugin.commands.guessed_model import GuessedModel
from moelora_plugin.errors import AdapterError

BASE = Base()
TRAINED = dataclasses.replace(train(BASE), rslora=False)
SCALE = TRAINED.alpha / TRAINED.rank
Q_A = torch.linspace(-1, 1, TRAINED.rank * BASE.hidden).view(TRAINED.rank, -1)
Q_B = torch.linspace(-1, 2, 16 * TRAINED.rank).view(16, -1)


def stacks():
    for layer in TRAINED.layers():
        for name, (a, b) in TRAINED.stacks(layer, fuse=False).items():
            yield layer, name, a, b


def assert_right(folder, base=BASE):
    loaded = Loaded(base, folder)
    loaded.assert_deltas(TRAINED.deltas())
    (delta,) = loaded.linears.values()
    torch.testing.assert_close(delta.float(), SCALE * Q_B @ Q_A)


def by_mlx(folder, block="mlp.switch_mlp", **fields):
    query = "model.layers.0.self_attn.q_proj"
    tensors = {f"{query}.lora_a": Q_A.T.contiguous(), f"{query}.lora_b": Q_B.T.contiguous()}
    for layer, name, a, b in stacks():
        module = f"model.layers.{layer}.{block}.{name}_proj"
        tensors |= {f"{module}.lora_a": a, f"{module}.lora_b": b}
    for name in ("adapters.safetensors", "0000100_adapters.safetensors"):
        save_file(tensors, folder / name)
    lora = {"rank": TRAINED.rank, "scale": SCALE, "dropout": 0.1}
    config = {"fine_tune_type": "lora", "iters": 100, "lora_parameters": lora, **fields}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("block", ["mlp.switch_mlp", "mlp.experts", "experts.switch_glu"])
def test_mlx(tmp_path, block):
    assert_right(by_mlx(tmp_path, block))


@pytest.mark.parametrize(
    "fields",
    [
        {"fine_tune_type": "full"},
        {"lora_parameters": {"rank": 4, "alpha": 8}},
        {"lora_parameters": [4]},
    ],
)
def test_mlx_configs_that_do_not_give_plain_lora(tmp_path, fields):
    with pytest.raises(AdapterError, match=next(iter(fields))):
        Loaded(BASE, by_mlx(tmp_path, **fields))


def test_mlx_dora(tmp_path):
    query, magnitude = "model.layers.0.self_attn.q_proj", torch.rand(len(Q_B))
    file = by_mlx(tmp_path, fine_tune_type="dora") / "adapters.safetensors"
    tensors = {key: one for key, one in load_file(file).items() if key.startswith(query)}
    for path in tmp_path.glob("*.safetensors"):
        save_file(tensors | {f"{query}.m": magnitude}, path)
    saved = read_saved(tmp_path)
    factors = read_adapter(saved.fields, saved.tensors, GuessedModel(saved)).linears[query]
    assert torch.equal(factors.extras.magnitude, magnitude) and torch.equal(factors.b, Q_B)


def by_torchtune(folder, prefix="decoder.", **others):
    query = f"{prefix}layers.0.attn.q_proj"
    tensors = {f"{query}.lora_a.weight": Q_A, f"{query}.lora_b.weight": Q_B, **others}
    for layer, name, a, b in stacks():
        module = f"{prefix}layers.{layer}.mlp.experts"
        tensors |= {f"{module}.lora_{name}_a": a.mT, f"{module}.lora_{name}_b": b.mT}
    torch.save(tensors, folder / "adapter_model.pt")
    config = {"peft_type": "LORA", "r": TRAINED.rank, "lora_alpha": TRAINED.alpha}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def test_torchtunes_llama_4(tmp_path):
    assert_right(by_torchtune(tmp_path), Base(family="llama4_text"))


def test_torchtunes_other_weights_and_models_are_refused(tmp_path):
    with pytest.raises(AdapterError, match=r"magnitude.*no LoRA factor"):
        Loaded(BASE, by_torchtune(tmp_path, **{"decoder.layers.0.attn.q_proj.magnitude": Q_B}))
    with pytest.raises(AdapterError, match="under a name that"):  # their q and k are reordered
        Loaded(BASE, by_torchtune(tmp_path, prefix=""))


def test_skyrl_scales_lowered_experts_by_the_configs_rank():
    saved = per_expert(TRAINED)
    saved.config |= BRIDGE_FIELDS | {"r": 4 * TRAINED.rank}
    saved.tensors = {k: 4 * v if "lora_B" in k else v for k, v in saved.tensors.items()}
    Loaded(BASE, saved).assert_deltas(TRAINED.deltas())


@pytest.mark.parametrize("fields", [{}, {"auto_mapping": {"unsloth_fixed": True}}])
def test_fused_tensors_in_a_request_are_packed_as_vllm_reads_them(fields):
    trained = train(BASE, one_a=True)
    saved = fused(trained, **fields, **{FOR_VLLM_FIELD: True})
    Loaded(BASE, saved).assert_deltas(trained.deltas())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("^", "module."),
        ("^", "_orig_mod."),
        ("^", PREFIX),
        (r"\.mlp\.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp."),
        (r"\.weight$", "._fsdp_wrapped_module.weight"),
    ],
)
def test_wrappers_leave_the_adapter_as_it_is(old, new):
    Loaded(BASE, per_expert(TRAINED).rename(old, new)).assert_deltas(TRAINED.deltas())


def test_one_tensor_under_two_names_must_have_one_value():
    saved = per_expert(TRAINED)
    second = {k.replace(".weight", ".default.weight"): v.clone() for k, v in saved.tensors.items()}
    saved.tensors |= second
    Loaded(BASE, saved).assert_deltas(TRAINED.deltas())
    second[max(second)][0, 0] += 1
    with pytest.raises(AdapterError, match="twice, with other values"):
        Loaded(BASE, saved)
