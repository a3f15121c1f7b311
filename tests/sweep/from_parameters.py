"""For a family that transformers lacks: a checkpoint named after the host model's parameters."""

import json
import re
import shutil
import zlib

import torch
from random_weights import ALPHA, RANK, by_target, draw, draw_factors, is_embedding, is_language
from safetensors.torch import save_file
from tiny_config import COMMON, renamed, save
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig


def experts_apart(block, firsts, lasts, gate, up, down):
    inputs = [one for one in (gate, up) if one]
    for expert, (first, last) in enumerate(zip(firsts, lasts, strict=True)):
        for part, weight in zip(inputs, first.chunk(len(inputs)), strict=True):
            yield f"{block}.{expert}.{part}.weight", weight
        yield f"{block}.{expert}.{down}.weight", last


def parameters_apart(name, module, packed, seen):
    """The module's own parameters, in the parts that a checkpoint has."""
    parent, _, leaf = name.rpartition(".")
    for kind, weight in module.named_parameters(recurse=False):
        if id(weight) in seen:  # tied
            continue
        seen.add(id(weight))
        if hasattr(module, "shard_indices"):  # a vocabulary, which may be padded
            yield f"{name}.{kind}", weight[: module.org_vocab_size]
        elif len(parts := packed.get(leaf, ())) > 1:
            sizes = getattr(module, "part_sizes", None) or getattr(module, "output_sizes", None)
            sizes = sizes or len(weight) // len(parts)
            for part, rows in zip(parts, weight.split(sizes), strict=True):
                yield f"{parent}.{part}.{kind}", rows
        else:
            yield f"{name}.{kind}".removeprefix("."), weight


def draw_weights(parameters):
    torch.manual_seed(0)
    tensors = {}
    for name, weight in parameters:
        values = torch.zeros(weight.shape, dtype=torch.float32, device="cpu")
        if weight.is_floating_point():
            draw(name, values)
        tensors[name] = values.to(weight.dtype)
    return tensors


def register_config(name):
    """In place of the class that real checkpoints bring along."""

    class RemoteConfig(PreTrainedConfig):
        model_type = name

        def __init__(self, **fields):
            parts = {key: fields.pop(key) for key in list(fields) if key.endswith("_config")}
            super().__init__(**fields)
            vars(self).update({key: PreTrainedConfig(**part) for key, part in parts.items()})

    RemoteConfig.__qualname__, globals()[name] = name, RemoteConfig  # SGLang pickles its config
    if name not in CONFIG_MAPPING:
        AutoConfig.register(name, RemoteConfig)


class FromParameters:
    """A host's subclass has `_weights` once its first engine has started."""

    logprobs = None

    def __init__(self, recipe, folder):
        self.base = folder / "base"
        self.base.mkdir()
        fields = {"architectures": [recipe.architecture], "model_type": recipe.model_type}
        language = COMMON | recipe.config
        fields |= recipe.outer | {"text_config": language} if recipe.outer else language
        (self.base / "config.json").write_text(json.dumps(fields))
        self._recipe = recipe

    def targets(self):
        return by_target(
            name
            for name, weight in self._weights.items()
            if is_language(name) and weight.ndim == 2 and re.search(r"(?<!norm)\.weight$", name)
        )

    def write(self, names, adapter, merged):
        """The adapter is as PEFT saves one for a model with a module for each of these weights."""
        torch.manual_seed(zlib.crc32(" ".join(names).encode()))
        weights, factors = dict(self._weights), {}
        saved = [renamed(name, self._recipe) for name in names]
        is_stacked = len(set(saved)) < len(names)
        modules = [name.removesuffix(".weight") for name in (names if is_stacked else saved)]
        for name, module in zip(names, modules, strict=True):
            embeds = is_embedding(name)
            outputs, inputs = weights[name].T.shape if embeds else weights[name].shape
            a, b = torch.empty(RANK, inputs), torch.empty(outputs, RANK)
            draw_factors(a, b, embeds)
            change = ALPHA / RANK * (a.T @ b.T if embeds else b @ a)
            weights[name] = (weights[name] + change).to(weights[name].dtype)
            key = f"base_model.model.{module}.lora_" + ("embedding_{}" if embeds else "{}.weight")
            factors |= {key.format("A"): a, key.format("B"): b}
        adapter.mkdir(parents=True)
        save_file(factors, adapter / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": modules}
        (adapter / "adapter_config.json").write_text(json.dumps(config))
        merged.mkdir(parents=True)
        shutil.copy(self.base / "config.json", merged)
        save(weights, merged, self._recipe)
