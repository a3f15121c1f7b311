"""For a family that transformers lacks: a checkpoint named after the vLLM model's parameters."""

import json
import re
import shutil
import zlib

import torch
from random_weights import ALPHA, RANK, by_target, draw, draw_factors, is_embedding, is_language
from safetensors.torch import save_file
from tiny_config import COMMON, renamed, save
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.transformers_utils.config import _CONFIG_REGISTRY


def _experts(block, firsts, lasts, gate, up, down):
    inputs = [one for one in (gate, up) if one]
    for expert, (first, last) in enumerate(zip(firsts, lasts, strict=True)):
        for part, weight in zip(inputs, first.chunk(len(inputs)), strict=True):
            yield f"{block}.{expert}.{part}.weight", weight
        yield f"{block}.{expert}.{down}.weight", last


def _unpacked(model):
    """Each parameter, in the parts that a checkpoint has."""
    packed, seen = {}, set()
    for name, module in model.named_modules():
        packed |= getattr(module, "packed_modules_mapping", None) or {}
        parent, _, leaf = name.rpartition(".")
        if isinstance(module, RoutedExperts):
            parts = [getattr(module, f"ckpt_{one}_proj_name") for one in ("gate", "up", "down")]
            yield from _experts(parent, module.w13_weight, module.w2_weight, *parts)
            continue
        if hasattr(module, "w2s"):  # MiniCPM has experts of its own
            yield from _experts(f"{name}.experts", module.ws, module.w2s, "w1", "w3", "w2")
            continue
        for kind, weight in module.named_parameters(recurse=False):
            if id(weight) in seen:
                continue
            seen.add(id(weight))
            if isinstance(module, VocabParallelEmbedding):
                yield f"{name}.{kind}", weight[: module.org_vocab_size]
            elif len(parts := packed.get(leaf, ())) > 1:
                sizes = getattr(module, "part_sizes", None) or getattr(module, "output_sizes", None)
                sizes = sizes or len(weight) // len(parts)
                for part, rows in zip(parts, weight.split(sizes), strict=True):
                    yield f"{parent}.{part}.{kind}", rows
            else:
                yield f"{name}.{kind}".removeprefix("."), weight


def _draw_weights(model):
    torch.manual_seed(0)
    tensors = {}
    for name, weight in _unpacked(model):
        values = torch.zeros(weight.shape, dtype=torch.float32, device="cpu")
        if weight.is_floating_point():
            draw(name, values)
        tensors[name] = values.to(weight.dtype)
    return tensors


def _register_config(name):
    """In place of the class that real checkpoints bring along."""

    class RemoteConfig(PreTrainedConfig):
        model_type = name

        def __init__(self, **fields):
            parts = {key: fields.pop(key) for key in list(fields) if key.endswith("_config")}
            super().__init__(**fields)
            vars(self).update({key: PreTrainedConfig(**part) for key, part in parts.items()})

    AutoConfig.register(name, RemoteConfig)


class FromParameters:
    logprobs = None

    def __init__(self, recipe, folder):
        self.base = folder / "base"
        self.base.mkdir()
        if recipe.model_type not in {*CONFIG_MAPPING, *_CONFIG_REGISTRY}:
            _register_config(recipe.model_type)
        fields = {"architectures": [recipe.architecture], "model_type": recipe.model_type}
        language = COMMON | recipe.config
        fields |= recipe.outer | {"text_config": language} if recipe.outer else language
        (self.base / "config.json").write_text(json.dumps(fields))
        self._recipe = recipe
        self._write_when_built()

    def _write_when_built(self):
        """The checkpoint is made for the first model that vLLM builds, which then loads it."""
        host_load = DefaultModelLoader.load_weights

        def load_weights(loader, model, *args):
            DefaultModelLoader.load_weights = host_load
            self._weights = _draw_weights(model)
            save(self._weights, self.base, self._recipe)
            host_load(loader, model, *args)

        DefaultModelLoader.load_weights = load_weights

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
