"""For a family that transformers lacks: a checkpoint named after the vLLM model's parameters."""

import json
import shutil
import zlib

import torch
from random_weights import ALPHA, RANK, by_target, draw, draw_factors, is_embedding, is_language
from safetensors.torch import load_file, save_file
from tiny_config import COMMON
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

_WEIGHTS = "model.safetensors"


def _experts(name, module):
    block = name.removesuffix(".routed_experts")
    inputs = [one for one in (module.ckpt_gate_proj_name, module.ckpt_up_proj_name) if one]
    for expert, (first, last) in enumerate(zip(module.w13_weight, module.w2_weight, strict=True)):
        for part, weight in zip(inputs, first.chunk(len(inputs)), strict=True):
            yield f"{block}.{expert}.{part}.weight", weight
        yield f"{block}.{expert}.{module.ckpt_down_proj_name}.weight", last


def _unpacked(model):
    """Each parameter, in the parts that a checkpoint has."""
    packed, seen = {}, set()
    for name, module in model.named_modules():
        packed |= getattr(module, "packed_modules_mapping", None) or {}
        if isinstance(module, RoutedExperts):
            yield from _experts(name, module)
            continue
        parent, _, leaf = name.rpartition(".")
        for kind, weight in module.named_parameters(recurse=False):
            if id(weight) in seen:
                continue
            seen.add(id(weight))
            if isinstance(module, VocabParallelEmbedding):
                yield f"{name}.{kind}", weight[: module.org_vocab_size]
            elif len(parts := packed.get(leaf, ())) > 1:
                for part, rows in zip(parts, weight.split(module.output_sizes), strict=True):
                    yield f"{parent}.{part}.{kind}", rows
            else:
                yield f"{name}.{kind}".removeprefix("."), weight


@register_model_loader("from_parameters")
class _Loader(DefaultModelLoader):
    """Writes the checkpoint for the model that vLLM has just built, then loads it as usual."""

    def load_weights(self, model, model_config):
        self.load_config.load_format = "auto"
        torch.manual_seed(0)
        tensors = {}
        for name, weight in _unpacked(model):
            if weight.is_floating_point():
                draw(name, tensors.setdefault(name, torch.empty(weight.shape, device="cpu")))
            else:
                tensors[name] = torch.zeros_like(weight, device="cpu")
        save_file(tensors, f"{model_config.model}/{_WEIGHTS}")
        super().load_weights(model, model_config)


class FromParameters:
    logprobs = None

    def __init__(self, recipe, folder):
        self.base = folder / "base"
        self.base.mkdir()
        fields = {"architectures": [recipe.architecture], "model_type": recipe.model_type}
        language = COMMON | recipe.config
        fields |= recipe.outer | {"text_config": language} if recipe.outer else language
        (self.base / "config.json").write_text(json.dumps(fields))

    @property
    def load_format(self):
        return "auto" if (self.base / _WEIGHTS).exists() else "from_parameters"

    def targets(self):
        return by_target(
            name
            for name, weight in load_file(self.base / _WEIGHTS).items()
            if is_language(name) and weight.ndim == 2 and name.endswith(".weight")
        )

    def write(self, names, adapter, merged):
        """The adapter is as PEFT saves one for a model with a module for each of these weights."""
        torch.manual_seed(zlib.crc32(" ".join(names).encode()))
        weights, factors = load_file(self.base / _WEIGHTS), {}
        modules = [name.removesuffix(".weight") for name in names]
        for name, module in zip(names, modules, strict=True):
            embeds = is_embedding(name)
            outputs, inputs = weights[name].T.shape if embeds else weights[name].shape
            a, b = torch.empty(RANK, inputs), torch.empty(outputs, RANK)
            draw_factors(a, b, embeds)
            weights[name] = weights[name] + ALPHA / RANK * (a.T @ b.T if embeds else b @ a)
            key = f"base_model.model.{module}.lora_" + ("embedding_{}" if embeds else "{}.weight")
            factors |= {key.format("A"): a, key.format("B"): b}
        adapter.mkdir(parents=True)
        save_file(factors, adapter / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": modules}
        (adapter / "adapter_config.json").write_text(json.dumps(config))
        merged.mkdir(parents=True)
        shutil.copy(self.base / "config.json", merged)
        save_file(weights, merged / _WEIGHTS)
