"""Collect tensors under PEFT's keys, and write them with the config that describes them."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from moelora_plugin.adapters.canonical import LinearFactors
from moelora_plugin.adapters.storage.files import CONFIG_NAME
from moelora_plugin.adapters.tensor_keys import PEFT_PREFIX
from moelora_plugin.adapters.values import is_finite, not_finite

FORMAT_VERSION = 1
_PEFT_VERSION = "0.22.0"  # whose conventions are written; readers tell the layout from it


def _commonest(values: Iterable[float]) -> float:
    counts = Counter(values)
    return max(counts, key=counts.__getitem__, default=1)


def _pattern(values: Mapping[str, float], default: float) -> dict[str, float]:
    """Few keys, since PEFT tries each on each module. The first match wins."""
    alike: dict[str, dict[str, float]] = defaultdict(dict)
    for path, value in values.items():
        parts = (r"\d+" if part.isdecimal() else re.escape(part) for part in path.split("."))
        alike[r"\.".join(parts)][path] = value
    single: dict[str, float] = {}
    general: dict[str, float] = {}
    for key, group in alike.items():
        usual = _commonest(group.values())
        single |= {re.escape(path): value for path, value in group.items() if value != usual}
        general |= {key: usual} if usual != default else {}
    return single | general


class PeftFile:
    def __init__(self) -> None:
        self._tensors: dict[str, torch.Tensor] = {}
        self._ranks: dict[str, int] = {}  # by the path that patterns match
        self._alphas: dict[str, float] = {}
        self._parameters: list[str] = []
        self._modules: list[str] = []
        self._whole: set[str] = set()
        self._options: dict[str, Any] = {}

    def add_tensor(self, name: str, tensor: torch.Tensor) -> None:
        if not is_finite(tensor):
            raise not_finite(name, tensor, tensor.dtype)
        # safetensors takes neither views nor one tensor under two keys.
        self._tensors[PEFT_PREFIX + name] = tensor.clone(memory_format=torch.contiguous_format)

    def _describe(self, path: str, rank: int, scale: float) -> None:
        alpha = float(scale * rank)
        self._ranks[path], self._alphas[path] = rank, int(alpha) if alpha.is_integer() else alpha

    def add_module(
        self, name: str, a: torch.Tensor, b: torch.Tensor, scale: float, is_embedding: bool = False
    ) -> None:
        for side, tensor in (("A", a), ("B", b)):
            suffix = f"lora_embedding_{side}" if is_embedding else f"lora_{side}.weight"
            self.add_tensor(f"{name}.{suffix}", tensor)
        self._modules.append(name)
        self._describe(name, len(a), scale)

    def add_parameter(
        self, path: str, wrapper: str, a: torch.Tensor, b: torch.Tensor, rank: int, scale: float
    ) -> None:
        """PEFT saves the factors of the parameter at `path` under the name of its `wrapper`."""
        self.add_tensor(f"{wrapper}.lora_A.weight", a)
        self.add_tensor(f"{wrapper}.lora_B.weight", b)
        self._parameters.append(path)
        self._describe(path, rank, scale)

    def add_whole(self, module: str, leaf: str, tensor: torch.Tensor) -> None:
        self.add_tensor(f"{module}.{leaf}", tensor)
        self._whole.add(module)

    def add_extras(self, name: str, factors: LinearFactors) -> None:
        extras, base = factors.extras, f"{name}.base_layer" if factors.rank else name
        if extras.weight is not None and extras.tokens is not None:
            self.add_tensor(f"{name}.token_adapter.trainable_tokens_delta", extras.weight)
            self._options.setdefault("trainable_token_indices", {})[name] = extras.tokens.tolist()
        elif extras.weight is not None and factors.rank:
            self.add_tensor(f"{base}.weight", extras.weight)
        elif extras.weight is not None:
            self.add_whole(name, "weight", extras.weight)
        for key, tensor, option in (
            (f"{name}.lora_magnitude_vector", extras.magnitude, {"use_dora": True}),
            (f"{name}.lora_B.bias", extras.lora_bias, {"lora_bias": True}),
            (f"{base}.bias", extras.bias, {} if name in self._whole else {"bias": "all"}),
        ):
            if tensor is not None:
                self.add_tensor(key, tensor)
                self._options |= option

    def _targets(self) -> list[str]:
        """Whole names where they will do, so that PEFT adapts nothing else."""
        if not any(".experts." in name for name in self._modules):
            return self._modules
        # PEFT on transformers 5 recognises per-expert modules only by their last name.
        return sorted({name.rpartition(".")[2] for name in self._modules})

    def save(self, folder: Path, carried: Mapping[str, Any]) -> None:
        rank, alpha = _commonest(self._ranks.values()), _commonest(self._alphas.values())
        fields = {
            "peft_type": "LORA",
            "peft_version": _PEFT_VERSION,
            **carried,
            "modules_to_save": sorted(self._whole) or None,
            "inference_mode": True,
            "bias": "none",
            "r": rank,
            "lora_alpha": alpha,
            "rank_pattern": _pattern(self._ranks, rank),
            "alpha_pattern": _pattern(self._alphas, alpha),
            "target_modules": self._targets(),
            "target_parameters": self._parameters or None,
            **self._options,
        }
        (folder / CONFIG_NAME).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
        metadata = {"format": "pt", "moelora_format": str(FORMAT_VERSION)}
        save_file(self._tensors, folder / "adapter_model.safetensors", metadata)
