"""The layers of the running model that take LoRA, under the names that adapters give them."""

import re
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.utils import PPMissingLayer
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.runtime_context import get_parallel

from moelora_patches.base_copies import BaseCopies, own_tokens
from moelora_patches.sglang.layers import inkling, latent, linears, norms
from moelora_patches.sglang.layers.ends import Embedding, Head
from moelora_patches.sglang.layers.experts import Experts
from moelora_patches.sglang.layers.shared_expert import FusedSharedExpert
from moelora_patches.sglang.layers.support import is_plain_moe
from moelora_plugin import settings
from moelora_plugin.adapters.base_model import (
    ExpertLayer,
    LinearLayer,
    Unserved,
    left_out,
    unknown_layer,
)
from moelora_plugin.adapters.canonical import LinearFactors
from moelora_plugin.adapters.loading import Adapter, read_adapter
from moelora_plugin.adapters.module_names import by_standard_name, standard_name, without_trunk
from moelora_plugin.adapters.storage.files import SavedAdapter
from moelora_plugin.adapters.tensor_keys import is_in_experts
from moelora_plugin.errors import AdapterError

# The first is never called. Of the second, only the projections of DeepSeek's own kind are served.
_UNSERVED = re.compile(r"\.conv1d$|\.indexer\.")
_INDEXER_QUERIES = "wq_b", "weights_proj"
_BARE_QK_NORM = re.compile(r"(?<=[0-9])\.(?=[qk]_norm$)")  # Qwen3.5's hang on the layer itself


def _values_from_keys(config: Any) -> set[str]:
    """Gemma 4's k_proj layers that SGLang loads into v_proj too, by standard name."""
    kinds = config.layer_types if getattr(config, "attention_k_eq_v", False) else ()
    numbers = (number for number, kind in enumerate(kinds) if kind == "full_attention")
    return {f"layers.{number}.self_attn.k_proj" for number in numbers}


def _is_indexer(module: Any) -> bool:
    return type(module).__name__ == "Indexer"


def _is_sharded_plainly(module: Any) -> bool:
    """By tokens, over the ranks that get the same batch."""
    is_plain = isinstance(module, VocabParallelEmbedding) and hasattr(module, "weight")
    if not is_plain or module.weight.itemsize == 1:
        return False
    is_whole = module.num_embeddings == module.org_vocab_size and len(own_tokens(module)) > 0
    return is_whole and module.tp_size in (1, get_parallel().tp_size)


def _on_other_stages(modules: dict[str, Any], stage: int, stages: int) -> tuple[str, ...]:
    """How the standard names of those modules start. Every stage may hold the two ends."""
    missing = (name for name, one in modules.items() if isinstance(one, PPMissingLayer))
    names = [without_trunk(name) for name in missing]
    names += ["embed_tokens"] * (stage > 0) + ["lm_head"] * (stage < stages - 1)
    return tuple(f"{name}." for name in names)


class RunningModel:
    def __init__(
        self,
        model: torch.nn.Module,
        config: Any,
        dtype: torch.dtype,
        stage: int = 0,
        stages: int = 1,
    ) -> None:
        modules = self._modules = dict(model.named_modules(remove_duplicate=False))
        self._elsewhere = _on_other_stages(modules, stage, stages) if stages > 1 else ()
        self.is_tied: bool = getattr(config, "tie_word_embeddings", False)
        self.base_copies = BaseCopies()
        self.experts: dict[str, Experts] = {}
        self.dora_faults: dict[str, str | None] = {}  # by layer of experts
        self.linears: dict[str, linears.Linear | linears.Bare] = {}
        self.ends: dict[str, Embedding | Head] = {}
        self.norms: dict[str, norms.Norm] = {}
        self._idle_norms: set[str] = set()
        # The host's own LoRA asks for this too. Unasked, an indexer keeps its fusions and graphs.
        is_unfused = envs.SGLANG_DISABLE_DSA_INDEXER_FUSION.get()
        indexers = [name for name, one in modules.items() if is_unfused and _is_indexer(one)]
        self.indexer_queries = [{f"{one}.{leaf}" for leaf in _INDEXER_QUERIES} for one in indexers]
        in_indexers = {f"{one}.wk" for one in indexers}.union(*self.indexer_queries)
        reorders_qk = hasattr(model, "permute_qk_weight_for_rotary")  # Llama 4, as it loads
        for name, module in model.named_modules():
            owner = modules[name.rpartition(".")[0]]
            if is_plain_moe(module):
                self.experts[name] = Experts(module, config, dtype)
            elif inkling.is_plain_sink(module):
                self.experts[name] = inkling.Sink(module, config.model_type, dtype)
            elif not standard_name(name) or (_UNSERVED.search(name) and name not in in_indexers):
                continue  # a tower's rows are not the batch's
            elif self._is_elsewhere(name) or is_in_experts(name):
                continue
            elif name.endswith(".kv_b_proj"):
                if not latent.remedy(owner):
                    self.linears[name] = latent.Latent(name, module, owner)
            elif linears.is_served(name, module):
                self.linears[name] = linears.Linear(name, module, owner, reorders_qk)
            elif type(module) is torch.nn.Linear and linears.is_shared_gate(module, owner):
                self.linears[name] = linears.SharedGate(name, module, owner, dtype)
            elif type(module) is torch.nn.Linear or type(module).__name__ in linears.BARE_ROUTERS:
                self.linears[name] = linears.Bare(name, module, dtype)
            elif type(module) is VocabParallelEmbedding and _is_sharded_plainly(module):
                self.ends[name] = Embedding(name, module)
            elif norms.is_norm(module) and norms.are_served():
                self.norms[name] = norms.Norm(name, module, dtype)
            elif norms.is_norm(module):
                self._idle_norms.add(name)
        self.head: Head | None = None
        for name, module in model.named_modules():  # a multimodal model has it further down
            if type(module) is LogitsProcessor and name.endswith("logits_processor"):
                name = name.removesuffix("logits_processor") + "lm_head"
                is_here = standard_name(name) and not self._is_elsewhere(name)
                if is_here and _is_sharded_plainly(head := modules.get(name)):
                    self.head = self.ends[name] = Head(name, module, head)

        is_inkling = type(model).__name__ == "InklingForConditionalGeneration"
        self._inkling = inkling.Inkling(modules, self.experts) if is_inkling else None
        routed = (name for name in self.experts if not (is_inkling and inkling.is_sink(name)))
        # The Transformers backend has them one level down.
        self._blocks = {name.rpartition(".")[0].removesuffix(".experts"): name for name in routed}
        self._owners = {
            one.name: owner for owner in self.linears.values() for one in owner.layers()
        }
        self._linears = {one.name: one for owner in self.linears.values() for one in owner.layers()}
        self._linears |= {name: one.layer for name, one in (self.ends | self.norms).items()}
        self._shared = [
            FusedSharedExpert(name, one.geometry)
            for name, one in self.experts.items()
            if one.has_shared_expert
        ]
        for shared in self._shared:
            self._linears |= shared.linear_layers()
        copied = _values_from_keys(config)
        self._keys_to_values = {
            name: name.replace(".k_proj", ".v_proj")
            for name in self._linears
            if standard_name(name) in copied
        }
        for name in self._keys_to_values.values():  # the trained model has no such layer
            del self._linears[name]
        self._by_standard_name = by_standard_name([*modules])
        self._by_standard_name |= by_standard_name([*self._blocks, *self._linears])
        for standard, name in list(self._by_standard_name.items()):
            self._by_standard_name.setdefault(_BARE_QK_NORM.sub(".self_attn.", standard), name)
            if standard.endswith(".mlp.gate"):  # Hunyuan-A13B's checkpoint has it one level down
                self._by_standard_name.setdefault(f"{standard}.wg", name)
        if self._inkling:
            self._by_standard_name |= self._inkling.other_names
            for name in self._inkling.fused & self._linears.keys():
                self._linears[name] = replace(self._linears[name], is_interleaved=False)

    @property
    def others(self) -> dict[str, Any]:
        """All that take adapters, but the experts."""
        return self.linears | self.ends | self.norms

    def read(self, saved: SavedAdapter) -> Adapter:
        """With every factor under the name of the layer that applies it."""
        if self._inkling:
            adapter = self._inkling.read(saved, self)
        else:
            adapter = read_adapter(saved.fields, saved.tensors, self)
        for shared in self._shared:
            shared.move_factors(adapter)
        for keys in self._keys_to_values.keys() & adapter.linears.keys():
            adapter.linears[self._keys_to_values[keys]] = adapter.linears[keys]
        for name in self.norms.keys() & adapter.linears.keys():
            self._check_norm(self.norms[name], adapter.linears[name])
        return adapter

    def _check_norm(self, norm: norms.Norm, factors: LinearFactors) -> None:
        base, trained = self.base_copies.readable(norm.host.weight), factors.extras.weight
        assert base is not None and trained is not None
        if not norm.can_scale(base, trained):
            raise AdapterError(
                f"The base's weight has zeros where {factors.source!r} has none, so moelora "
                "cannot apply it. Merge the adapter, or train without that module."
            )

    def _own_name(self, saved: str) -> str:
        return self._by_standard_name.get(standard_name(saved) or "", saved)

    def names_for(self, saved: str) -> list[str]:
        """Of the layers that get the factors of that name."""
        name = self._own_name(saved)
        return [name, self._keys_to_values[name]] if name in self._keys_to_values else [name]

    def _is_elsewhere(self, name: str) -> bool:
        return f"{standard_name(name)}.".startswith(self._elsewhere)

    def experts_in(self, saved_block: str) -> str | None:
        return self._blocks.get(self._own_name(saved_block))

    def expert_layer(self, saved_block: str) -> ExpertLayer | Unserved:
        if self._is_elsewhere(saved_block):
            return Unserved.OTHER_RANK
        if (name := self.experts_in(saved_block)) is None:
            if f"{self._own_name(saved_block)}.experts" in self._modules:  # not as a plain FusedMoE
                raise left_out(f"{saved_block}.experts", "Serve it on vLLM, or train without them")
            raise unknown_layer(f"{saved_block}.experts")
        return ExpertLayer(name, self.experts[name].geometry, self.dora_faults[name])

    def linear_layer(self, saved: str) -> LinearLayer | Unserved:
        if self._is_elsewhere(saved):
            return Unserved.OTHER_RANK
        if (layer := self._linears.get(name := self._own_name(saved))) is None:
            if name in self._modules and name.endswith(".kv_b_proj"):
                raise left_out(saved, latent.remedy(self._modules[name.rpartition(".")[0]]))
            parent, _, leaf = saved.rpartition(".")
            is_in_indexer = _is_indexer(self._modules.get(self._own_name(parent)))
            if is_in_indexer and leaf in (*_INDEXER_QUERIES, "wk"):
                raise left_out(saved, "Set SGLANG_DISABLE_DSA_INDEXER_FUSION=1")
            if name in self._idle_norms:
                raise left_out(saved, f"Set {settings.NORMS}=1")
            root = saved.removeprefix("model.").partition(".")[0]
            is_in_tower = not standard_name(saved) and root in self._modules
            if is_in_tower or hasattr(self._modules.get(name), "weight"):
                raise left_out(saved, "Serve it on vLLM, or train without that module")
            raise unknown_layer(saved)
        return layer

    def holds(self, saved: str, leaf: str, tensor: torch.Tensor) -> bool:
        module, copies = self._modules.get(name := self._own_name(saved)), self.base_copies
        if self._is_elsewhere(saved):
            # That stage checks it. A tied embedding also stands for our head.
            if not (self.is_tied and self.head and standard_name(saved) == "embed_tokens"):
                return True
            module = self.head.host
        if leaf == "weight" and isinstance(module, VocabParallelEmbedding):
            return copies.is_embedding(module, tensor)
        if leaf == "weight" and isinstance(owner := self._owners.get(name), linears.Linear):
            is_sized = tensor.shape[:1] == (self._linears[name].outputs,)
            return is_sized and copies.is_linear(owner.host, owner.name, owner.shard, name, tensor)
        return copies.is_tensor(module, leaf, tensor)
