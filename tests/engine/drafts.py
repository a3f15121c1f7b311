"""Drafts for a toy, each as vLLM's `speculative_config` names it."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from toy_models import LAYERS
from transformers import AutoConfig


def ngram(toy, folder):
    return {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2}


def draft_model(toy, folder):
    """The base model: its drafts are accepted without an adapter, and mostly rejected with one."""
    return {"method": "draft_model", "model": toy.path}


def mtp(toy, folder):
    """The last layer again, as GLM-4 MoE stores its draft layer."""
    shutil.copytree(toy.path, folder)
    weights, config = load_file(folder / "model.safetensors"), AutoConfig.from_pretrained(folder)
    last, size = f"model.layers.{LAYERS - 1}.", config.hidden_size
    layer = {key.removeprefix(last): one for key, one in weights.items() if key.startswith(last)}
    layer |= {f"{name}.weight": torch.ones(size) for name in ("enorm", "hnorm", "shared_head.norm")}
    layer["eh_proj.weight"] = torch.eye(size).repeat(1, 2)
    weights |= {f"model.layers.{LAYERS}.{key}": one.clone() for key, one in layer.items()}
    save_file(weights, folder / "model.safetensors")
    fields = json.loads((folder / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(fields))
    return {"method": "mtp", "model": str(folder)}


def eagle(toy, folder):
    target = AutoConfig.from_pretrained(toy.path)
    names = "vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads"
    sizes = {name: getattr(target, name) for name in (*names, "max_position_embeddings")}
    config = AutoConfig.for_model("llama", num_hidden_layers=1, intermediate_size=96, **sizes)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    return {"method": "eagle", "model": str(folder), "draft_load_config": {"load_format": "dummy"}}
