"""A checkpoint that transformers saves, with adapters that PEFT saves and merges."""

import copy
import warnings
import zlib

import torch
import transformers
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from random_weights import ALPHA, RANK, by_target, draw, draw_factors, is_embedding, is_language
from tiny_config import amend, tiny_config
from torch.nn.utils.rnn import pad_sequence

_MODULES = (torch.nn.Linear, torch.nn.Embedding)


def _model_class(recipe, config):
    if hasattr(transformers, recipe.architecture):
        return getattr(transformers, recipe.architecture)
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


class FromTransformers:
    def __init__(self, recipe, folder):
        self._recipe, self.base = recipe, folder / "base"
        torch.manual_seed(0)
        config = tiny_config(recipe)
        self._model = _model_class(recipe, config)._from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        )
        for name, weight in self._model.eval().named_parameters():
            if weight.is_floating_point():
                is_stack = weight.ndim == 3 and "expert" in name
                draw(name, weight, config.get_text_config().hidden_size if is_stack else None)
        self._is_tied = recipe.config.get("tie_word_embeddings")
        if self._is_tied:  # else each token would only predict itself
            self._model.get_input_embeddings().weight.data /= 8
        self._models = {self.base: self._model}
        self._save(self._model, self.base)

    def _save(self, model, folder):
        model.save_pretrained(folder)
        amend(folder, self._recipe)

    def _owner(self, name):
        return self._model.get_submodule(name.rpartition(".")[0])

    def targets(self):
        """What PEFT can adapt: linear layers, embeddings, routers and stacks of experts."""
        return by_target(
            name
            for name, weight in self._model.named_parameters()
            if is_language(name)
            and not (self._is_tied and is_embedding(name))
            and weight.is_floating_point()
            and (
                (weight.ndim == 2 and name.endswith(".weight"))
                or (weight.ndim == 3 and "expert" in name)
            )
        )

    def write(self, names, adapter, merged):
        torch.manual_seed(zlib.crc32(" ".join(names).encode()))
        modules = [name for name in names if isinstance(self._owner(name), _MODULES)]
        config = LoraConfig(
            r=RANK,
            lora_alpha=ALPHA,
            target_modules=[name.removesuffix(".weight") for name in modules],
            target_parameters=[name for name in names if name not in modules] or None,
        )
        model = copy.deepcopy(self._model)
        # For a family that it knows, PEFT would take the dense MLP's names for the experts'.
        model.config.model_type = "unconverted"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="peft")
            adapted = get_peft_model(model, config)
            for layer in adapted.modules():
                if isinstance(layer, LoraLayer) and layer.lora_embedding_A:
                    factors = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
                    draw_factors(*factors, embeds=True)
                elif isinstance(layer, LoraLayer):
                    draw_factors(layer.lora_A["default"].weight, layer.lora_B["default"].weight)
            adapted.create_or_update_model_card = lambda _: None
            adapted.save_pretrained(adapter, save_embedding_layers=False)
            model = self._models[merged] = adapted.merge_and_unload()
        model.config.model_type = self._model.config.model_type
        self._save(model, merged)

    @torch.no_grad()
    def logprobs(self, checkpoint, texts):
        padded = pad_sequence([torch.tensor(one) for one in texts], True, padding_value=8)
        logits = self._models[checkpoint](input_ids=padded, use_cache=False).logits
        return [rows[: len(one)].log_softmax(-1) for one, rows in zip(texts, logits, strict=True)]
