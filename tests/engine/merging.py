"""Adapters in trainers' own layouts. The reference is transformers, with the deltas merged in."""

import copy
import zlib

import torch
from trainers import PREFIX, Base, trained_by


def _trunk(model):
    return getattr(model.model, "language_model", model.model)


def _experts(layer):
    return next(module for name, module in layer.named_modules() if name.endswith(".experts"))


def base_of(toy, block):
    model = toy.model(None)
    layers = _trunk(model).layers
    experts, *sizes = _experts(layers[0]).down_proj.shape
    hidden = model.config.get_text_config().hidden_size
    return Base(experts, hidden, sum(sizes) - hidden, toy.family, len(layers), block)


class Merged:
    """`trainer`'s adapter for `toy`, to which linear factors can be added."""

    def __init__(self, toy, trainer, block="model.layers.{}.mlp", **options):
        self.toy, self.trainer = toy, trainer
        self.model, base = copy.deepcopy(toy.model(None)), base_of(toy, block)
        torch.manual_seed(seed := zlib.crc32(trainer.encode()))
        self.trained, self.saved = trained_by(trainer, base, seed, **options)
        is_transposed = toy.family.startswith(("gpt_oss", "llama4"))
        for (layer, expert, name), delta in self.trained.deltas().items():
            experts = _experts(_trunk(self.model).layers[layer])
            weight = (experts.down_proj if name == "down" else experts.gate_up_proj).data[expert]
            weight = weight.T if is_transposed else weight
            if name != "down":
                is_up = name == "up"
                weight = weight[is_up::2] if toy.family == "gpt_oss" else weight.chunk(2)[is_up]
            weight += delta

    def silence_experts(self):
        """So that only what is added next can move the output."""
        self.saved.tensors.clear()
        self.model = copy.deepcopy(self.toy.model(None))
        return self

    def add(self, saved_name, own_name=None, strength=0.5):
        """On the weight that transformers calls `own_name`."""
        weight = self.model.get_parameter(f"{own_name or saved_name}.weight")
        is_embedding, trained = saved_name.endswith(".embed_tokens"), self.trained
        before = weight.data.clone()
        # A tied head must not follow the embedding.
        weight = self.model.get_submodule(own_name or saved_name).weight = torch.nn.Parameter(
            before.clone()
        )
        matrix = weight.data.T if is_embedding else weight.data
        scale = trained.alpha / trained.rank ** (0.5 if trained.rslora else 1)
        a = torch.randn(trained.rank, matrix.shape[1]) * matrix.std()
        b = torch.randn(len(matrix), trained.rank) * strength / trained.rank**0.5 / scale
        matrix += scale * b @ a
        if is_embedding:
            names = ("lora_embedding_A", "lora_embedding_B", "base_layer.weight")
            for name, tensor in zip(names, (a, b, before), strict=True):
                self.saved.tensors[f"{PREFIX}{saved_name}.{name}"] = tensor
        else:
            self.saved.add(saved_name, a, b)
        return self

    def add_fused_qkv(self, saved_name, own_attention):
        """One pair of factors over the three projections that transformers keeps apart."""
        attention, trained = self.model.get_submodule(own_attention), self.trained
        weights = [attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]
        scale = trained.alpha / trained.rank ** (0.5 if trained.rslora else 1)
        a = torch.randn(trained.rank, weights[0].shape[1]) / 16
        parts = [torch.randn(len(weight), trained.rank) / 2 for weight in weights]
        for weight, b in zip(weights, parts, strict=True):
            weight.data += b @ a
        self.saved.add(saved_name, a, torch.cat(parts) / scale)
        return self

    def add_in_parts(self, whole, sizes, rank):
        """As Tinker trains it: each run of rows in `sizes`, by name, has its own factors."""
        weight, parent = self.model.get_parameter(f"{whole}.weight"), whole.rpartition(".")[0]
        scale = self.trained.alpha / rank ** (0.5 if self.trained.rslora else 1)
        self.saved.config["r"] = rank
        for name, rows in zip(sizes, weight.data.split(list(sizes.values())), strict=True):
            a = torch.randn(rank, rows.shape[1]) * rows.std()
            b = torch.randn(len(rows), rank) / rank**0.5
            rows += b @ a
            self.saved.add(f"{parent}.{name}", a, b / scale)
        return self

    def case(self, name=None, length=10):
        return self.toy.case(self.toy.adopt(name or self.trainer, self.saved, self.model), length)
