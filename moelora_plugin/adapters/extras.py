"""Read what an adapter holds beside LoRA pairs: DoRA, biases, whole modules and token rows."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from moelora_plugin.adapters.base_model import BaseModel, LinearLayer, Unserved, spans_vocabulary
from moelora_plugin.adapters.canonical import EXTRAS, Extras, LinearFactors
from moelora_plugin.adapters.config.fields import MERGE
from moelora_plugin.adapters.config.peft_config import PeftConfig
from moelora_plugin.adapters.module_names import is_draft_layer, standard_name
from moelora_plugin.adapters.pacing import give_way
from moelora_plugin.adapters.tensor_keys import BASE, TRAINED, SortedTensors, is_in_experts
from moelora_plugin.errors import AdapterError

_Tensors = dict[str, torch.Tensor]
_EMBEDDING, _HEAD = "embed_tokens", "lm_head"
_AGAIN = "Use the config that was saved with these weights."
_OTHER_BASE = "Serve the base model that it was trained on."


def check_config_agrees(saved: SortedTensors, config: PeftConfig) -> None:
    """PEFT would fill in what the file lacks, and drop what the config does not announce."""
    if config.has_lora_bias and saved.experts:
        raise AdapterError(
            f"The adapter has {EXTRAS['lora_bias']} (lora_bias) on routed experts, where moelora "
            f"serves only LoRA and DoRA. {MERGE}"
        )
    experts = [one for block in saved.experts.values() for one in block]
    for leaf, field, is_set in (
        ("magnitude", "use_dora", config.uses_dora),
        ("lora_bias", "lora_bias", config.has_lora_bias),
    ):
        having = {name for name, tensors in saved.others.items() if leaf in tensors}
        paired = {one.name for one in saved.linears if leaf == "magnitude" or not one.is_embedding}
        if leaf == "magnitude":
            having |= {one.name for one in experts if one.magnitude is not None}
            paired |= {one.name for one in experts if is_set}
        if odd := having ^ (paired if is_set else set()):
            raise AdapterError(
                f"adapter_config.json has {field} = {str(is_set).lower()}, but {min(odd)!r} "
                f"{'has a' if min(odd) in having else 'has no'} tensor for that. {_AGAIN}"
            )
    if config.trained_tokens and not any("token_rows" in one for one in saved.others.values()):
        raise AdapterError(f"The adapter lacks the rows for trainable_token_indices. {_AGAIN}")


def _wrong_shape(name: str, what: str, tensor: torch.Tensor, layer: LinearLayer) -> AdapterError:
    return AdapterError(
        f"{name!r} has {what} of shape {tuple(tensor.shape)}, but this model's layer maps "
        f"{layer.inputs} to {layer.outputs}. {_OTHER_BASE}"
    )


def _weight_shape(layer: LinearLayer) -> tuple[int | None, ...]:
    sizes = layer.outputs, layer.inputs
    return sizes[:1] if layer.is_norm else sizes[::-1] if layer.is_embedding else sizes


def _fitted(name: str, kind: str, tensor: torch.Tensor, layer: LinearLayer) -> torch.Tensor:
    if kind in layer.refused:
        raise AdapterError(f"{name!r} has {EXTRAS[kind]}, and {layer.refused[kind]}. {MERGE}")
    wanted = _weight_shape(layer) if kind == "weight" else (layer.outputs,)
    if tensor.ndim == len(wanted) and tensor.numel():
        known = [size or given for size, given in zip(wanted, tensor.shape, strict=True)]
        if list(tensor.shape) == known:
            return tensor
        if layer.has_vocabulary and kind == "weight" and spans_vocabulary(tensor.shape, known):
            return tensor
    raise _wrong_shape(name, EXTRAS[kind], tensor, layer)


def _without_factors(name: str, layer: LinearLayer, tensor: torch.Tensor) -> LinearFactors:
    """Where the model does not know its sizes, they are those of `tensor`."""
    rows, columns, *_ = *tensor.shape, 0, 0
    inputs, outputs = (rows, columns) if layer.is_embedding else (columns, rows)
    a, b = torch.empty(0, layer.inputs or inputs), torch.empty(layer.outputs or outputs, 0)
    return LinearFactors(a, b, 1.0, name, layer.is_embedding)


class ExtrasReader:
    """Adds to `linears`, which is by the model's names."""

    def __init__(
        self, model: BaseModel, config: PeftConfig, linears: dict[str, LinearFactors]
    ) -> None:
        self._model, self._config, self._linears = model, config, linears
        self.copies: dict[tuple[str, str], torch.Tensor] = {}
        self.excluded: list[str] = []
        self.has_read = False  # anything that is no copy

    def read(self, saved: SortedTensors) -> None:
        modules = {name: self._by_origin(name, one) for name, one in saved.others.items()}
        tokens = {name: self._tokens(name) for name in modules if "token_rows" in modules[name]}
        self._drop_copies(modules)
        if self._model.is_tied:
            self._tie(modules, tokens)
        for name, tensors in modules.items():
            give_way()
            if is_draft_layer(name):
                self.excluded.append(name)
                continue
            for leaf, tensor in self._served(tensors):
                try:
                    self._add(name, leaf, tensor, tokens.get(name, []))
                except AdapterError:
                    # What was saved whole may not have been trained, as a router's buffers are not.
                    if not self._model.holds(name, leaf, tensor):
                        raise
                    self.copies[name, leaf] = tensor

    def _by_origin(self, name: str, tensors: _Tensors) -> _Tensors:
        """With BASE before what stands for the base model's tensor, and no other prefix."""
        inside = f"{name}."
        is_whole = any(f"{module}." in inside for module in self._config.whole_modules)
        found = {}
        for key, tensor in sorted(tensors.items(), key=lambda item: item[0].startswith(TRAINED)):
            is_copy = key == "weight" and not (is_whole or TRAINED + key in tensors)
            found[BASE + key if is_copy else key.removeprefix(TRAINED)] = tensor
        return found

    def _drop_copies(self, modules: dict[str, _Tensors]) -> None:
        for name, tensors in modules.items():
            copy = tensors.get(f"{BASE}weight")
            if copy is not None and self._model.holds(name, "weight", copy):
                self.copies[name, "weight"] = tensors.pop(f"{BASE}weight")

    def _tokens(self, name: str) -> list[int]:
        is_head, lists = standard_name(name) == _HEAD, self._config.trained_tokens
        for ending, ids in lists.items():
            if name.endswith(ending) and (ending or not is_head):
                return ids
        if is_head and len(lists) == 1:  # it was tied to the embedding
            return next(iter(lists.values()))
        raise AdapterError(f"trainable_token_indices names no rows for {name!r}. {_AGAIN}")

    def _tie(self, modules: dict[str, _Tensors], tokens: dict[str, list[int]]) -> None:
        """PEFT saves a tied weight, and its trained rows, under the embedding's name alone."""
        names = {standard_name(name): name for name in modules}
        if (embedding := names.get(_EMBEDDING)) is None:
            return
        head = names.get(_HEAD, _HEAD)
        ours, theirs = modules[embedding], modules.setdefault(head, {})
        if f"{BASE}weight" in ours and (head, "weight") not in self.copies:
            theirs.setdefault(f"{BASE}weight", ours[f"{BASE}weight"])
        if "token_rows" in ours and theirs.keys().isdisjoint(("token_rows", "weight")):
            theirs["token_rows"], tokens[head] = ours["token_rows"], tokens[embedding]

    @staticmethod
    def _served(tensors: _Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        """A trained copy hides the base's. Token rows come last, on top of either."""
        for key, tensor in sorted(tensors.items(), key=lambda item: item[0] == "token_rows"):
            if key == (leaf := key.removeprefix(BASE)) or leaf not in tensors:
                yield leaf, tensor

    def _add(self, name: str, leaf: str, tensor: torch.Tensor, tokens: list[int]) -> None:
        if is_in_experts(name) or leaf not in (*EXTRAS, "token_rows"):
            raise AdapterError(
                f"'{name}.{leaf}' is no LoRA factor, and is not known to equal this model's own. "
                f"moelora cannot serve other values for it. {MERGE}"
            )
        layer = self._model.linear_layer(name)
        if isinstance(layer, LinearLayer):
            factors = self._linears.get(layer.name) or _without_factors(name, layer, tensor)
            if leaf == "token_rows":
                extras = _with_rows(name, factors.extras, tensor, tokens, layer)
            else:
                extras = replace(factors.extras, **{leaf: _fitted(name, leaf, tensor, layer)})
            if extras.magnitude is not None and extras.weight is not None:
                raise AdapterError(f"{name!r} has DoRA on a weight that is not the base's. {MERGE}")
            self._linears[layer.name] = replace(factors, extras=extras)
        elif layer is Unserved.EXCLUDED:
            self.excluded.append(name)
        self.has_read = True


def _with_rows(
    name: str, extras: Extras, rows: torch.Tensor, ids: list[int], layer: LinearLayer
) -> Extras:
    if cause := layer.refused.get("weight", "" if layer.has_vocabulary else "it has no tokens"):
        raise AdapterError(f"{name!r} has trained token rows, and {cause}. {MERGE}")
    whole = _weight_shape(layer) if extras.weight is None else extras.weight.shape
    if not ids or rows.ndim != 2 or len(rows) != len(ids) or whole[1] not in (None, rows.shape[1]):
        raise _wrong_shape(name, f"rows for {len(ids)} tokens", rows, layer)
    if whole[0] and max(ids) >= whole[0]:
        raise AdapterError(
            f"{name!r} has a row for token {max(ids)}, but this model has {whole[0]} tokens. "
            f"{_OTHER_BASE}"
        )
    tokens, order = torch.tensor(ids, device=rows.device).sort()
    if extras.weight is None:
        return replace(extras, weight=rows[order], tokens=tokens)
    return replace(
        extras, weight=extras.weight.index_copy(0, tokens, rows[order].to(extras.weight))
    )
