"""Find an adapter's files and read them."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moelora_plugin.adapters.formats import mlx, torchtune
from moelora_plugin.adapters.storage import other_files, timeouts, trainer_files, unfinished_saves
from moelora_plugin.adapters.storage.private_copy import FileCopy, copy_file
from moelora_plugin.adapters.storage.tensor_files import TensorBudget, check_size, read_tensors
from moelora_plugin.adapters.storage.trainer_files import KTRANSFORMERS_EXPERTS
from moelora_plugin.errors import AdapterError, AdapterNotFoundError

CONFIG_NAME = "adapter_config.json"
MAX_JSON_BYTES = 64 * 2**20
_SUFFIXES = (".safetensors", ".bin", ".pt")  # the first that is present wins, as in PEFT
_SHARD = re.compile(r"(?P<stem>.+)-[0-9]{5}-of-(?P<count>[0-9]{5})(?P<suffix>\.\w+)")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

TRIES = 3
DOWNLOAD_SECONDS = 3600  # a hub's client reports no progress, and times out dead connections itself


@dataclass(frozen=True)
class SavedAdapter:
    fields: dict[str, Any]  # of adapter_config.json
    tensors: dict[str, torch.Tensor]


@dataclass(frozen=True)
class SavedFiles:
    """A private copy of one whole save. Nothing here touches storage."""

    location: Path  # without links to folders, which may point at another save later
    fields: dict[str, Any]
    weights: list[FileCopy]
    listed: dict[str, str]  # by the shards' index
    other_configs: dict[str, dict[str, Any]]
    other_keys: dict[str, list[str]]  # by the files that were not copied
    budget: TensorBudget

    def digest(self) -> bytes:
        """The same on any machine. It takes several times as long as the copy."""
        fields = trainer_files.with_other_configs(self.other_configs, self.fields)
        if isinstance(targets := fields.get("target_modules"), list):  # a set, in PEFT
            fields["target_modules"] = sorted(map(str, targets))
        config = json.dumps(fields, sort_keys=True).encode()
        return hashlib.sha256(config + b"".join(one.digest() for one in self.weights)).digest()

    def parse(self) -> SavedAdapter:
        tensors: dict[str, torch.Tensor] = {}
        for copy in self.weights:
            found = read_tensors(copy, self.budget)
            if copy.path.name == KTRANSFORMERS_EXPERTS:
                found = trainer_files.from_ktransformers(found, self.fields)
            if twice := tensors.keys() & found.keys():
                raise AdapterError(f"{min(twice)!r} is in two files. Save the adapter again.")
            tensors.update(found)
        if lost := self.listed.keys() - tensors.keys():
            raise AdapterError(
                f"The index lists {min(lost)!r}, but no shard holds it. Save the adapter again."
            )
        other_files.check_nothing_left_out(self.other_keys, tensors)
        names = [copy.path.name for copy in self.weights]
        trainer_files.check_configs(self.other_configs, self.fields, names)
        fields = trainer_files.with_other_configs(self.other_configs, self.fields)
        for trainer in (mlx, torchtune):
            if trainer.has_written(fields, tensors):
                return SavedAdapter(*trainer.as_peft(fields, tensors))
        return SavedAdapter(fields, tensors)


def locate(name: str) -> Path:
    """A folder or a file of an adapter, from its path or its id on the Hugging Face Hub."""
    path = Path(os.path.expanduser(name))
    if os.path.lexists(path) or not _HUB_ID.fullmatch(name):
        return path
    timeouts.note_progress(DOWNLOAD_SECONDS)
    wanted = ["adapter*", *trainer_files.CONFIGS, *other_files.TENSOR_FILES]
    unwanted = ["*/*", *other_files.TRAINER_STATE, *other_files.OTHER_MODELS]
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=unwanted))
    except Exception as error:
        raise AdapterNotFoundError(
            f"{name!r} is not a path here, and the Hub did not give it ({type(error).__name__}). "
            "Check the name, and `hf auth login` if it is private."
        ) from error


def read_saved(path: Path) -> SavedAdapter:
    """`path` is the adapter's folder, its config, its weights, their index or one shard."""
    return _copy_saved(path, waits_for_quiet=False).parse()


def copy_for_serving(name: str, find: Callable[[str], Path] = locate) -> SavedFiles:
    """For an engine, where a trainer may be saving at this moment, and storage may hang."""
    return timeouts.with_timeout(name, lambda: _copy_saved(find(name), waits_for_quiet=True))


def _copy_saved(path: Path, waits_for_quiet: bool) -> SavedFiles:
    timeouts.note_progress()
    try:
        for _ in range(TRIES - 1):
            try:
                return _copy_once(path, waits_for_quiet)
            except unfinished_saves.UnfinishedSaveError:
                timeouts.pause(unfinished_saves.POLL_SECONDS)
        return _copy_once(path, waits_for_quiet)
    except OSError as error:
        raise AdapterError(
            f"{str(path)!r} cannot be read ({error.strerror}). Check the path and its permissions."
        ) from error


def _copy_once(path: Path, waits_for_quiet: bool) -> SavedFiles:
    folder = path.parent if path.is_file() else path
    if not (folder / CONFIG_NAME).is_file():
        raise AdapterNotFoundError(
            f"There is no {str(folder / CONFIG_NAME)!r}. "
            "Give the folder that the trainer saved the adapter to."
        )
    is_named = path != folder and path.name not in (CONFIG_NAME, KTRANSFORMERS_EXPERTS)
    folder = folder.resolve()  # a trainer may point its link at the next save meanwhile
    first = folder / path.name if is_named else _find_weights(folder)
    stamps = {one: unfinished_saves.stamp(one) for one in (folder / CONFIG_NAME, first)}
    listed, names = _shards_of(first)
    extras = _known_extras(folder)
    names += [KTRANSFORMERS_EXPERTS] if KTRANSFORMERS_EXPERTS in extras else []
    for name in {*names, *extras} - {first.name}:
        stamps[folder / name] = unfinished_saves.stamp(folder / name)
    if waits_for_quiet:
        unfinished_saves.wait_until_quiet(stamps)

    present = os.listdir(folder)
    unfinished_saves.check_no_successor(first, present)
    other_keys = other_files.keys_of_other_files(folder, present, names)
    try:
        fields, budget = _read_json(folder / CONFIG_NAME), TensorBudget()
        configs = {one: _read_json(folder / one) for one in trainer_files.CONFIGS if one in extras}
        sizes = {folder / name: stamps[folder / name].size for name in names}
        for one, size in sizes.items():
            check_size(one, size, budget)
        timeouts.wait_for_memory(sum(sizes.values()))
        weights = [copy_file(one, size) for one, size in sizes.items()]
    finally:
        unfinished_saves.check_unchanged(stamps)  # also the likelier cause of any error
    if _known_extras(folder) != extras:
        raise unfinished_saves.changed(folder)
    location = first if is_named else folder
    return SavedFiles(location, fields, weights, listed, configs, other_keys, budget)


def _known_extras(folder: Path) -> set[str]:
    known = KTRANSFORMERS_EXPERTS, *trainer_files.CONFIGS
    names = {one for one in known if os.path.lexists(folder / one)}
    if broken := next((name for name in names if not (folder / name).is_file()), None):
        raise AdapterError(
            f"{str(folder / broken)!r} is no file, or is a broken link. "
            "Copy or download the adapter again, whole."
        )
    return names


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
    if (by_mlx := folder / "adapters.safetensors").is_file():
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


def _shards_of(path: Path) -> tuple[dict[str, str], list[str]]:
    """What the index lists, if `path` is one, and the names of all the files of weights."""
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
    return listed, names
