"""Find an adapter's files and read them."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moelora_plugin.adapters.tensor_files import TensorBudget, read_tensor_file
from moelora_plugin.errors import AdapterError, AdapterNotFoundError

CONFIG_NAME = "adapter_config.json"
MAX_JSON_BYTES = 64 * 2**20
_SUFFIXES = (".safetensors", ".bin", ".pt")  # the first that is present wins, as in PEFT
_SHARD = re.compile(r"(?P<stem>.+)-[0-9]{5}-of-(?P<count>[0-9]{5})(?P<suffix>\.\w+)")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_State = tuple[int, int, int, int]

TRIES = 3
KEEPS_CHANGING = (
    "Its files kept changing while they were read. Save each version to a folder of its own."
)


@dataclass(frozen=True)
class SavedAdapter:
    fields: dict[str, Any]  # of adapter_config.json
    tensors: dict[str, torch.Tensor]
    stamp: int = 0  # on one machine, the same for two readings of the same unchanged files


def locate(name: str) -> Path:
    """A folder or a file of an adapter, from its path or its id on the Hugging Face Hub."""
    path = Path(os.path.expanduser(name))
    if os.path.lexists(path) or not _HUB_ID.fullmatch(name):
        return path
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(name, allow_patterns="adapter_*"))
    except Exception as error:
        raise AdapterNotFoundError(
            f"{name!r} is not a path here, and the Hub did not give it ({type(error).__name__}). "
            "Check the name, and `hf auth login` if it is private."
        ) from error


def read_saved(path: Path) -> SavedAdapter:
    """`path` is the adapter's folder, its config, its weights, their index or one shard."""
    try:
        folder = path.parent if path.is_file() else path
        if not (folder / CONFIG_NAME).is_file():
            raise AdapterNotFoundError(
                f"There is no {str(folder / CONFIG_NAME)!r}. "
                "Give the folder that the trainer saved the adapter to."
            )
        weights_name = path.name if path != folder and path.name != CONFIG_NAME else None
        for _ in range(TRIES):
            # Resolved, since a trainer may point its link at the next save meanwhile.
            if saved := _read_unless_changed(folder.resolve(), weights_name):
                return saved
        raise AdapterError(KEEPS_CHANGING)
    except OSError as error:
        raise AdapterError(
            f"{str(path)!r} cannot be read ({error.strerror}). Check the path and its permissions."
        ) from error


def _state(path: Path) -> _State:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _read_unless_changed(folder: Path, weights_name: str | None) -> SavedAdapter | None:
    states = {folder / CONFIG_NAME: _state(folder / CONFIG_NAME)}
    fields = _read_json(folder / CONFIG_NAME)
    weights = folder / weights_name if weights_name else _find_weights(folder)
    tensors = _read_weights(weights, states)
    is_unchanged = all(_state(path) == state for path, state in states.items())
    return SavedAdapter(fields, tensors, hash(tuple(states.values()))) if is_unchanged else None


def _read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise AdapterError(
            f"{str(path)!r} is above the limit of {MAX_JSON_BYTES:,} bytes. "
            "Restore the file that the trainer saved."
        )
    try:
        fields = json.loads(path.read_bytes())  # bytes: json detects a BOM and UTF-16
    except (ValueError, RecursionError) as error:
        raise AdapterError(
            f"{str(path)!r} is not valid JSON ({error}). Restore the file that the trainer saved."
        ) from error
    if not isinstance(fields, dict):
        raise AdapterError(
            f"{str(path)!r} is not a JSON object. Restore the file that the trainer saved."
        )
    return fields


def _find_weights(folder: Path) -> Path:
    for suffix in _SUFFIXES:
        whole = folder / f"adapter_model{suffix}"
        index = folder / f"adapter_model{suffix}.index.json"
        shards = [index] if index.is_file() else [*folder.glob(f"adapter_model-00001-of-*{suffix}")]
        found = [path for path in (whole, *shards) if path.is_file()]
        if len(found) > 1:
            raise AdapterError(
                f"{str(folder)!r} holds both {found[0].name!r} and {found[1].name!r}, perhaps "
                "from different saves. Remove the stale one, or give the path of the other."
            )
        if found:
            return found[0]
    if (by_mlx := folder / "adapters.safetensors").is_file():  # so that the refusal names MLX
        return by_mlx
    raise AdapterError(
        f"{str(folder)!r} has no adapter_model.safetensors, .bin or .pt, or it is a broken link. "
        "Copy or download the adapter again, whole."
    )


def _read_index(path: Path) -> dict[str, str]:
    places = _read_json(path).get("weight_map")
    if not isinstance(places, dict) or not all(
        isinstance(name, str) and name == Path(name).name for name in places.values()
    ):
        raise AdapterError(
            f'{str(path)!r} needs a "weight_map" from tensors to files in its own folder. '
            "Restore the file that the trainer saved."
        )
    return places


def _read_weights(path: Path, states: dict[Path, _State]) -> dict[str, torch.Tensor]:
    """Notes in `states` how it found each file."""
    listed, names = {}, [path.name]
    if path.name.endswith(".index.json"):
        listed = _read_index(path)
        names = sorted(set(listed.values()))
    elif (shard := _SHARD.fullmatch(path.name)) and (count := int(shard["count"])):
        names = [f"{shard['stem']}-{n + 1:05}-of-{count:05}{shard['suffix']}" for n in range(count)]
    if missing := next((name for name in names if not (path.parent / name).is_file()), None):
        raise AdapterError(
            f"The shard {missing!r} is missing from {str(path.parent)!r}. "
            "Copy or download the adapter again, whole."
        )

    budget, tensors = TensorBudget(), dict[str, torch.Tensor]()
    for name in names:
        states[path.parent / name] = _state(path.parent / name)
        found = read_tensor_file(path.parent / name, budget)
        if twice := tensors.keys() & found.keys():
            raise AdapterError(f"{min(twice)!r} is in two shards. Save the adapter again.")
        tensors.update(found)
    if lost := listed.keys() - tensors.keys():
        raise AdapterError(
            f"{path.name!r} lists {min(lost)!r}, but no shard holds it. Save the adapter again."
        )
    return tensors
