"""Find weights in the files beside an adapter's own, which serving it would leave out."""

import contextlib
import pickletools
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO

from moelora_plugin.adapters.pacing import give_way
from moelora_plugin.adapters.storage.tensor_files import MAX_HEADER_BYTES, parse_header
from moelora_plugin.adapters.storage.timeouts import note_progress
from moelora_plugin.errors import AdapterError

TENSOR_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.npz")
TRAINER_STATE = ("optim*", "*_optim_states.*", "scheduler*", "rng_state*", "training_args*")
# Whole weights in these are not the adapter's: a base or merged model, and a critic's head.
OTHER_MODELS = ("model*", "pytorch_model*", "consolidated*", "value_head.*")

_SHARD_NUMBER = re.compile(r"-[0-9]{5}-of-[0-9]{5}$")
_FACTOR = re.compile(r"lora_?(?:embedding_)?(?:a|b|up|down)(?![a-z])", re.IGNORECASE)
_WHOLE_WEIGHT = re.compile(r"\.(?:weight|bias)$")
_WRAPPERS = re.compile(r"^(?:(?:base_model|model|module)\.)+|\._[a-z_]+(?=\.)|\.modules_to_save")
_MAX_KEY_LENGTH = 1000
_MAX_OPCODES = 20_000_000


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _stem(name: str) -> str:
    return _SHARD_NUMBER.sub("", Path(name).stem)


def _strings_in_pickle(file: IO[bytes]) -> Iterator[str]:
    """Nothing in it is run."""
    opcodes = zip(range(_MAX_OPCODES), pickletools.genops(file), strict=False)
    for _, (_, argument, _) in opcodes:
        if isinstance(argument, str):
            note_progress()
            give_way()
            yield argument


def _keys_in(path: Path) -> list[str]:
    """From the file's header alone. Of a pickle, all of its strings."""
    with path.open("rb") as file:
        if path.suffix == ".safetensors":
            if (length := int.from_bytes(file.read(8), "little")) > MAX_HEADER_BYTES:
                raise ValueError("it has no header")
            return list(parse_header(file.read(length)))
        keys: list[str] = []
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                for name in archive.namelist():
                    if name.endswith(".npy"):
                        keys.append(name.removesuffix(".npy"))
                    elif name.endswith("/data.pkl"):
                        keys += _strings_in_pickle(archive.open(name))
            return keys
        file.seek(0)
        if file.peek(1)[:1] == b"\x80":  # else no pickle: other things are called .bin too
            with contextlib.suppress(ValueError):
                for _ in range(4):  # torch's older format has its tensors' names in the fourth
                    keys += _strings_in_pickle(file)
        return keys


def keys_of_other_files(
    folder: Path, names: Iterable[str], read: list[str]
) -> dict[str, list[str]]:
    """By file, the keys that look like an adapter's weights, in files that are not `read`."""
    # The same stem with another suffix is the same weights in another format, as PEFT has it.
    stems, found = {"adapter_model", *map(_stem, read)}, {}
    for name in sorted(names):
        if _stem(name) in stems or not _matches(name, TENSOR_FILES):
            continue
        if _matches(name, TRAINER_STATE) or not (folder / name).is_file():
            continue
        is_model = _matches(name, OTHER_MODELS)
        try:
            keys = _keys_in(folder / name)
        except (TimeoutError, FileNotFoundError):
            note_progress()  # ends a read that was given up
            continue
        except Exception as error:
            if is_model:
                continue
            raise AdapterError(
                f"{str(folder / name)!r} may hold more of the adapter's weights, and cannot be "
                f"read ({str(error)[:200]!r}). Copy it again, or move it out of the folder."
            ) from error
        note_progress()
        keys = [key for key in keys if len(key) <= _MAX_KEY_LENGTH]
        if is_model:
            keys = list(filter(_FACTOR.search, keys))
        elif not name.endswith(".safetensors"):  # not all of a pickle's strings name tensors
            keys = [key for key in keys if _FACTOR.search(key) or _WHOLE_WEIGHT.search(key)]
        found[name] = keys
    return found


def _plain(key: str) -> str:
    """Without what PEFT and the trainers' wrappers add to the name of one tensor."""
    give_way()
    if factor := _FACTOR.search(key):
        key = key[: factor.end()]  # the adapter's name may follow
    return _WRAPPERS.sub("", key.replace(".default.", "."))


def check_nothing_left_out(other_keys: Mapping[str, list[str]], keys: Iterable[str]) -> None:
    """Other values for the same tensors are another checkpoint, and do no harm."""
    if not any(other_keys.values()):
        return
    served = set(map(_plain, keys))
    for name, others in other_keys.items():
        if lost := next((key for key in others if _plain(key) not in served), None):
            raise AdapterError(
                f"{name!r} beside the adapter holds weights that the adapter's own file lacks, "
                f"such as {lost!r}, and moelora does not read them. Save all in one PEFT file, "
                "or move that file out of the folder if it is no part of this adapter."
            )
