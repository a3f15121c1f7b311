"""Read an adapter's folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from moelora_plugin.errors import AdapterError

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")


def read_config(folder: Path) -> dict[str, Any]:
    """Raises FileNotFoundError where there is no adapter, which hosts report as "not found"."""
    path = folder / "adapter_config.json"
    try:
        fields = json.loads(path.read_bytes())  # bytes: json detects a BOM and UTF-16
    except NotADirectoryError as error:
        raise AdapterError(f"{str(folder)!r} is a file. Give the adapter's folder.") from error
    except ValueError as error:
        raise AdapterError(
            f"{str(path)!r} is not valid JSON ({error}). Restore the file that the trainer saved."
        ) from error
    if not isinstance(fields, dict):
        raise AdapterError(
            f"{str(path)!r} is not a JSON object. Restore the file that the trainer saved."
        )
    return fields


def read_tensors(folder: Path) -> Mapping[str, torch.Tensor]:
    path = next((folder / name for name in _WEIGHT_FILES if (folder / name).is_file()), None)
    if path is None:
        raise AdapterError(
            f"{str(folder)!r} has none of {', '.join(_WEIGHT_FILES)}. "
            "Give the folder that the trainer saved the adapter to."
        )
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # each library has its own errors for a damaged file
        raise AdapterError(
            f"{str(path)!r} cannot be read ({error!r}). Copy or download it again."
        ) from error
    if not isinstance(tensors, Mapping) or not all(map(torch.is_tensor, tensors.values())):
        raise AdapterError(f"{str(path)!r} is not a map of tensors. Save the adapter with PEFT.")
    return tensors
