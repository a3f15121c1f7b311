"""Sort an adapter's tensors by what their keys say. Each goes somewhere, or is refused."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from moelora_plugin.adapters.config.fields import MERGE
from moelora_plugin.adapters.config.peft_config import HEADS
from moelora_plugin.adapters.pacing import give_way
from moelora_plugin.adapters.storage.tensor_files import DTYPES, wrong_dtype
from moelora_plugin.errors import AdapterError

PEFT_PREFIX = "base_model.model."
ABSENT = torch.empty(0)  # stands for a factor that the file does not have

_MAX_KEY_LENGTH = 1000
# What PEFT, DDP, FSDP, activation checkpointing and torch.compile put into a name.
_WRAPPERS = re.compile(
    r"^(?:base_model\.model\.|module\.|_orig_mod\.|_fsdp_wrapped_module\.)+"
    r"|\._(?:orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)(?=\.)"
)
# What follows ".lora_" -> (which factor, whether of an embedding). State dicts name the adapter.
_FACTOR_SUFFIXES = {
    spelling.format(side): (index, spelling.startswith("embedding"))
    for index, side in enumerate("AB")
    for spelling in ("{}.weight", "{}.default.weight", "embedding_{}", "embedding_{}.default")
}
# What follows ".lora_" in tensors that PEFT saves, and uses only in training.
_TRAINING_STATE = ("velora_embed", "monteclora_sampler.")
# input_linear and output_linear are Granite's experts in older transformers.
_EXPERTS = re.compile(r"\.experts(?:\.|$)|(?<=\.block_sparse_moe)\.(?:in|out)put_linear$")
# PEFT's wrappers hold the trained copy of a module, or the base's, and say which in some files.
TRAINED, BASE = "trained ", "base "
_OWN_LEAVES = ("magnitude", "lora_bias", "token_rows")
_OTHER_TENSOR = re.compile(
    r"(?P<module>.+?)\.(?:"
    r"(?P<magnitude>lora_magnitude_vector(?:\.default)?(?:\.weight)?)"
    r"|(?P<lora_bias>lora_B(?:\.default)?\.bias)"
    r"|(?P<token_rows>token_adapter\.trainable_tokens_delta(?:\.default)?)"
    r"|(?:(?P<trained>modules_to_save(?:\.default)?\.)"
    r"|(?P<base>(?:(?:token_adapter|base_layer|original_module)\.)+))?(?P<leaf>[^.]+))"
)
_OTHER_FACTOR = re.compile(r"lora_(?:[ab]|up|down)(?!(?:\.default)?\.bias$)(?:\.|$)", re.IGNORECASE)
_HEAD = re.compile(rf"(?:.+\.)?({'|'.join(HEADS)})\.(weight|bias)")


class SavedModule(NamedTuple):
    """A module's two tensors, as the file has them."""

    name: str
    local_name: str  # within its MoE block, such as experts.3.up_proj
    a: torch.Tensor
    b: torch.Tensor
    is_embedding: bool
    magnitude: torch.Tensor | None = None  # DoRA's, in an expert

    @property
    def block(self) -> str:
        return self.name.removesuffix(f".{self.local_name}")

    def describe(self) -> str:
        a, b = ("absent" if side is ABSENT else tuple(side.shape) for side in (self.a, self.b))
        return f"{self.name!r} (A {a}, B {b})"


@dataclass
class SortedTensors:
    # By MoE block, such as model.layers.0.mlp.
    experts: dict[str, list[SavedModule]] = field(default_factory=lambda: defaultdict(list))
    linears: list[SavedModule] = field(default_factory=list)
    # All but factors: by module, and then by what `_OTHER_TENSOR` makes of the rest of the key.
    others: dict[str, dict[str, torch.Tensor]] = field(default_factory=lambda: defaultdict(dict))
    heads: dict[str, torch.Tensor] = field(default_factory=dict)  # such as score.weight
    # Tinker saves an empty w3 for experts that have no gate.
    placeholders: list[str] = field(default_factory=list)


def is_in_experts(module: str) -> bool:
    return bool(_EXPERTS.search(module))


def half_a_module(module: SavedModule) -> AdapterError:
    return AdapterError(f"{module.describe()} lacks a factor. Save the adapter again, whole.")


def empty_factors(name: str) -> AdapterError:
    return AdapterError(
        f"The factors of {name!r} are empty, as when a sharded run (ZeRO-3, FSDP) saves without "
        "gathering them. Save the adapter again, whole."
    )


def _bare(key: str) -> str:
    return _WRAPPERS.sub("", key)


def _check_copy(key: str, tensor: torch.Tensor, earlier: torch.Tensor) -> None:
    if earlier is not ABSENT and not torch.equal(tensor, earlier.to(tensor)):
        raise AdapterError(f"{key!r} is in the adapter twice, with other values. Remove one.")


def _sort_other(key: str, tensor: torch.Tensor, found: SortedTensors) -> None:
    name = _bare(key)
    if match := _HEAD.fullmatch(name):
        place, name = found.heads, f"{match[1]}.{match[2]}"
    elif _OTHER_FACTOR.search(name):
        raise AdapterError(
            f"{key!r} is a LoRA factor under a name that moelora does not read, such as "
            "torchtune's for Llama 3. Give the file in PEFT's format, or merge the adapter into "
            "its base model and serve that."
        )
    elif match := _OTHER_TENSOR.fullmatch(name):
        leaf = next((own for own in _OWN_LEAVES if match[own]), None) or match["leaf"]
        is_trained = match["trained"] is not None
        prefix = TRAINED if is_trained else BASE if match["base"] else ""
        place, name = found.others[match["module"]], prefix + leaf
    else:
        raise AdapterError(f"{key!r} names no weight of a model. {MERGE}")
    _check_copy(key, tensor, place.get(name, ABSENT))
    place[name] = tensor


def sort_tensors(tensors: Mapping[str, torch.Tensor], has_values: bool = True) -> SortedTensors:
    found, dtypes = SortedTensors(), set(DTYPES.values())
    pairs: dict[tuple[str, bool], list[torch.Tensor]] = {}
    for key, tensor in tensors.items():
        give_way()
        if len(key) > _MAX_KEY_LENGTH:
            raise AdapterError(f"The key {key[:200]!r}... is too long. Save the adapter again.")
        if tensor.dtype not in dtypes or (has_values and tensor.is_meta):
            raise wrong_dtype(key, "an empty shell" if tensor.is_meta else tensor.dtype)
        if tensor.requires_grad:  # a trainer's live parameter
            tensor = tensor.detach()
        module, _, suffix = _bare(key).rpartition(".lora_")
        if module and suffix in _FACTOR_SUFFIXES:
            side, is_embedding = _FACTOR_SUFFIXES[suffix]
            pair = pairs.setdefault((module, is_embedding), [ABSENT, ABSENT])
            _check_copy(key, tensor, pair[side])
            pair[side] = tensor
        elif not (module and suffix.startswith(_TRAINING_STATE)):
            _sort_other(key, tensor, found)

    for (name, is_embedding), (a, b) in pairs.items():
        give_way()
        if not a.numel() and not b.numel():
            if not name.endswith(".experts.w3"):
                raise empty_factors(name)
            found.placeholders.append(name)
        elif not is_embedding and (match := _EXPERTS.search(name)):
            cut, magnitude = match.start(), found.others.get(name, {}).pop("magnitude", None)
            found.experts[name[:cut]].append(
                SavedModule(name, name[cut + 1 :], a, b, False, magnitude)
            )
            if not found.others.get(name, True):
                del found.others[name]
        else:
            found.linears.append(SavedModule(name, name, a, b, is_embedding))
    return found
