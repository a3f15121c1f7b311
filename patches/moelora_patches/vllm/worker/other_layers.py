"""The pooled layers that the host's manager does not know: the head, the embedding and norms."""

from collections.abc import Iterator
from typing import Any

from vllm.config import get_current_vllm_config

from moelora_patches.base_copies import are_equal
from moelora_patches.layout_probe.checkpoint import vectors_of
from moelora_patches.vllm.layers import embedding, head, norms
from moelora_patches.vllm.versions import lora_parts
from moelora_plugin.adapters.base_model import (
    LinearLayer,
    embedding_layer,
    norm_layer,
    refused_extras,
)
from moelora_plugin.adapters.module_names import without_trunk
from moelora_plugin.adapters.shards.linear_shard import Slicing
from moelora_plugin.pool.binding import Bindings
from moelora_plugin.pool.head_context import HeadContext
from moelora_plugin.pool.token_contexts import EmbeddingContext, NormContext

_CHANGED_NORM = "vLLM does not hold that weight as the checkpoint has it"
_SOME_TOKENS = "under --enable-prompt-embeds, it gets only some of the batch's tokens"


class OtherLayers:
    def __init__(self, manager: Any) -> None:
        """Before the host has wrapped any layer."""
        self._manager, self._found = manager, embedding.find(manager.model)
        self.head: head.Head | None = None
        self.embedding: embedding.Embedding | None = None
        self.norms: dict[str, norms.Norm] = {}
        self.faults: dict[str, str] = {}  # by layer
        config = get_current_vllm_config().model_config
        configs = config.hf_config, config.hf_text_config
        self.is_tied = any(getattr(one, "tie_word_embeddings", False) for one in configs)
        self._has_prompt_embeds = config.enable_prompt_embeds

    def install(self) -> None:
        """After it has."""
        manager = self._manager
        head.remove_stock_heads(manager)
        found = None if manager.is_pooling_model else head.Head.find(manager.model)
        if found and lora_parts.is_targeted(manager, found.name):
            self.head = found
            self.faults |= {found.name: fault} if (fault := head.fault()) else {}
        if self._found and self._takes_adapters(self._found[0]):
            self.embedding = embedding.Embedding(*self._found)
            self.embedding.install(manager)
            self.faults |= {self._found[0]: _SOME_TOKENS} if self._has_prompt_embeds else {}
        self._find_norms()

    def _takes_adapters(self, name: str) -> bool:
        return self._manager.is_language(name) and lora_parts.is_targeted(self._manager, name)

    def _find_norms(self) -> None:
        model = self._manager.model
        loaded = {without_trunk(name): weight for name, weight in vectors_of(model).items()}
        for name, module in model.named_modules() if norms.are_served() else ():
            if norms.is_norm(module) and self._manager.is_language(name):
                self.norms[name], saved = norms.Norm(module), loaded.get(without_trunk(name))
                if saved is None or not are_equal(saved, module.weight):
                    self.faults[name] = _CHANGED_NORM

    def _with_contexts(self) -> dict[str, tuple[Any, Any]]:
        layers: dict[str, tuple[Any, Any]] = {n: (o, NormContext) for n, o in self.norms.items()}
        for layer, kind in ((self.head, HeadContext), (self.embedding, EmbeddingContext)):
            layers |= {layer.name: (layer, kind)} if layer else {}
        return layers

    @property
    def slicings(self) -> dict[str, Slicing]:
        return {name: layer.slicing for name, (layer, _) in self._with_contexts().items()}

    def layers(self) -> Iterator[LinearLayer]:
        """As adapters see them."""
        if self.head:
            shape, bias = self.head.slicing.shard.shape, getattr(self.head.weights, "bias", None)
            refused = refused_extras(bias is not None, takes_weight=True)
            yield LinearLayer(self.head.name, shape.inputs, shape.outputs[0], refused=refused)
        if self.embedding:
            base = self.embedding.base_layer
            yield embedding_layer(self.embedding.name, base.org_vocab_size, base.embedding_dim)
        for name, norm in self.norms.items():
            yield norm_layer(name, len(norm.module.weight))

    def bind(self, bindings: Bindings, max_rank: int) -> None:
        for name, (layer, kind) in self._with_contexts().items():
            bindings.bind_linear(name, layer, layer.slicing, max_rank, kind)
