"""A second file of weights, or a second config, is applied or refused. It is never passed over."""

import dataclasses
import json
import os

import numpy as np
import pytest
import torch
from reading_back import Loaded
from safetensors.torch import save_file
from trainers import PREFIX, Base, Saved, per_expert, train

from moelora_plugin.errors import AdapterError

BASE = Base()
TRAINED = dataclasses.replace(train(BASE), rslora=False)
Q_PROJ = "model.layers.0.self_attn.q_proj"
Q_FACTORS = torch.ones(TRAINED.rank, BASE.hidden), torch.ones(16, TRAINED.rank)
EXPERTS, MANIFEST = "fused_expert_lora.safetensors", "kt_adapter_manifest.json"


def by_ktransformers(folder, **fields):
    """Attention goes through PEFT, and the experts' stacks to a file of their own."""
    saved = Saved(TRAINED, **fields)
    saved.add(Q_PROJ, *Q_FACTORS)
    stacks = {
        f"layers.{layer}.experts.{name}_lora_{side}": stack
        for layer in TRAINED.layers()
        for name, pair in TRAINED.stacks(layer, fuse=False).items()
        for side, stack in zip("ab", pair, strict=True)
    }
    save_file(stacks, saved.write(folder) / EXPERTS)
    manifest = {"status": "ready", "lora": {"rank": TRAINED.rank, "alpha": float(TRAINED.alpha)}}
    (folder / MANIFEST).write_text(json.dumps(manifest))
    return folder


@pytest.mark.parametrize("name", ["", "adapter_model.safetensors", EXPERTS])
def test_both_of_ktransformers_files_are_applied(tmp_path, name):
    loaded = Loaded(BASE, by_ktransformers(tmp_path) / name)
    loaded.assert_deltas(TRAINED.deltas())
    (delta,) = loaded.linears.values()
    torch.testing.assert_close(delta.float(), torch.full((16, BASE.hidden), float(TRAINED.alpha)))


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"use_rslora": True}, "use_rslora"), ({"lora_alpha": 99}, "another rank or alpha")],
)
def test_ktransformers_experts_under_another_scale(tmp_path, fields, words):
    with pytest.raises(AdapterError, match=words):
        Loaded(BASE, by_ktransformers(tmp_path, **fields))


def test_ktransformers_experts_that_were_not_copied(tmp_path):
    (by_ktransformers(tmp_path) / EXPERTS).unlink()
    with pytest.raises(AdapterError, match="not the experts' weights"):
        Loaded(BASE, tmp_path)
    (tmp_path / MANIFEST).unlink()
    (tmp_path / EXPERTS).symlink_to("absent")
    with pytest.raises(AdapterError, match="broken link"):
        Loaded(BASE, tmp_path)


def test_a_rank_that_only_automodels_config_gives(tmp_path):
    saved = per_expert(TRAINED)
    saved.config["r"] *= 4
    config = saved.write(tmp_path) / "automodel_peft_config.json"
    config.write_text(json.dumps({"moe_rank_scaling": True}))
    Loaded(BASE, tmp_path).assert_deltas(TRAINED.deltas())
    config.write_text(json.dumps({"moe_rank_scaling": False}))
    with pytest.raises(AdapterError, match="scale is unknown"):
        Loaded(BASE, tmp_path)


def write(path, keys):
    tensors = {key: torch.ones(2, 2) for key in keys}
    if path.suffix == ".safetensors":
        save_file(tensors, path)
    elif path.suffix == ".npz":
        np.savez(path, **tensors)
    else:
        torch.save(tensors, path, _use_new_zipfile_serialization=path.suffix != ".pth")


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("attention.safetensors", f"{PREFIX}{Q_PROJ}.lora_A.weight"),
        ("new_embeddings.safetensors", "input_embeddings"),
        ("non_lora_trainables.bin", f"{PREFIX}model.mm_projector.weight"),
        ("experts.pth", "layers.0.experts.lora_a"),
        ("adapters.npz", "layers.0.q_proj.lora_b"),
        ("model.safetensors", f"{Q_PROJ}.lora_B.default.weight"),
    ],
)
def test_weights_that_only_another_file_has(tmp_path, name, key):
    write(per_expert(TRAINED).write(tmp_path) / name, [key])
    with pytest.raises(AdapterError, match=f"{name}.*{key}"):
        Loaded(BASE, tmp_path)


def test_what_else_a_checkpoint_holds_does_no_harm(tmp_path):
    saved = per_expert(TRAINED)
    in_training = [key.replace(".weight", ".default.weight") for key in saved.tensors]
    saved.write(tmp_path)
    write(tmp_path / "adapter_model.bin", ["stale.lora_A.weight"])
    write(tmp_path / "optimizer.pt", ["state.lora_A.weight"])
    write(tmp_path / "pytorch_model_fsdp.bin", [*in_training, "lm_head.weight"])
    write(tmp_path / "ema.safetensors", saved.tensors)
    write(tmp_path / "model.safetensors", ["lm_head.weight"])
    torch.save({"scale": 2.0}, tmp_path / "scaler.pt")
    (tmp_path / "tokens.bin").write_bytes(bytes(range(256)))
    os.mkfifo(tmp_path / "pipe.safetensors")
    Loaded(BASE, tmp_path).assert_deltas(TRAINED.deltas())
