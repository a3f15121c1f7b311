"""Read the tensors in the private copy of one file, within limits."""

import functools
import io
import json
import math
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moelora_plugin.adapters.pacing import give_way
from moelora_plugin.adapters.storage.private_copy import CopyReader, FileCopy
from moelora_plugin.errors import AdapterError
from moelora_plugin.terminal import printable

# A per-expert adapter for a trillion-parameter model has 140,000 tensors and 20 MB of header.
MAX_HEADER_BYTES = 96 * 2**20
MAX_TENSORS = 500_000
MAX_BYTES = 512 * 2**30
_MAX_AXES = 16

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_LFS_POINTER = b"version https://git-lfs"


@dataclass
class TensorBudget:
    """What the files of one adapter have used so far."""

    header_bytes: int = 0
    tensors: int = 0
    total_bytes: int = 0

    def spend(self, path: Path, header_bytes: int = 0, tensors: int = 0, size: int = 0) -> None:
        self.header_bytes += header_bytes
        self.tensors += tensors
        self.total_bytes += size
        for used, limit, what in (
            (self.header_bytes, MAX_HEADER_BYTES, "bytes of header"),
            (self.tensors, MAX_TENSORS, "tensors"),
            (self.total_bytes, MAX_BYTES, "bytes"),
        ):
            if used > limit:
                raise AdapterError(
                    f"{str(path)!r} brings the adapter to {used:,} {what}, above the limit of "
                    f"{limit:,}. It is damaged or not an adapter: copy or download it again."
                )


def wrong_dtype(key: str, dtype: object) -> AdapterError:
    return AdapterError(
        f"{key!r} is stored as {dtype}. Save the adapter in float32, bfloat16 or float16."
    )


def check_size(path: Path, size: int, budget: TensorBudget) -> None:
    """Before the file is copied."""
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise AdapterError(f"{str(path)!r} is a Git LFS pointer. Run `git lfs pull` there.")
    budget.spend(path, size=size)
    if path.suffix == ".safetensors":
        budget.spend(path, header_bytes=min(int.from_bytes(start[:8], "little"), size))


def read_tensors(copy: FileCopy, budget: TensorBudget) -> dict[str, torch.Tensor]:
    path = copy.path
    try:
        return (_read_safetensors if path.suffix == ".safetensors" else _read_pickle)(copy, budget)
    except AdapterError:
        raise
    except pickle.UnpicklingError as error:
        # Not torch's own message, which advises turning the protection off.
        raise AdapterError(
            f"{str(path)!r} cannot be read: it is damaged, or holds more than tensors, and "
            "loading that could run code. Save the adapter again as safetensors."
        ) from error
    except Exception as error:  # each library has its own errors for a damaged file
        raise AdapterError(
            f"{str(path)!r} cannot be read ({str(error)[:200]!r}). Copy or download it again."
        ) from error


def parse_header(text: bytes) -> dict[str, Any]:
    """Not through safetensors, which would hold the interpreter lock, and so the engine's steps,
    for the whole header. The hook lets other threads in after each entry."""

    def hook(entry: dict[str, Any]) -> dict[str, Any]:
        give_way()
        return entry

    header = json.loads(text.decode(), object_hook=hook)
    header.pop("__metadata__", None)
    return header


def _read_safetensors(copy: FileCopy, budget: TensorBudget) -> dict[str, torch.Tensor]:
    """The tensors are views of the copy."""
    raw, size = copy.data, len(copy.data)
    first = offset = 8 + int.from_bytes(raw[:8].numpy().tobytes(), "little")
    if offset > size:
        raise ValueError("it ends within its header")
    header = parse_header(raw[8:offset].numpy().tobytes())
    budget.spend(copy.path, tensors=len(header))

    @functools.cache
    def layout(dtype: str, *shape: int) -> tuple[torch.Tensor, tuple[int, ...], list[int], int]:
        if len(shape) > _MAX_AXES or not all(type(axis) is int and axis >= 0 for axis in shape):
            raise ValueError(f"a shape is {shape}")
        item = DTYPES[dtype].itemsize
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return raw[: size // item * item].view(DTYPES[dtype]), shape, strides, math.prod(shape)

    tensors = {}
    for key in sorted(header, key=lambda key: header[key]["data_offsets"]):
        give_way()
        entry = header.pop(key)
        if entry["dtype"] not in DTYPES:
            raise wrong_dtype(key, printable(str(entry["dtype"])[:20]))
        elements, shape, strides, count = layout(entry["dtype"], *entry["shape"])
        item = elements.itemsize
        end = offset + count * item
        # The format leaves no gaps between tensors.
        if entry["data_offsets"] != [offset - first, end - first] or end > size:
            raise ValueError(f"{key} is cut short or out of place")
        if offset % item:  # some writers do not align
            tensors[key] = torch.empty(shape, dtype=elements.dtype)
            tensors[key].view(-1).view(torch.uint8).copy_(raw[offset:end])
        else:
            tensors[key] = elements.as_strided(shape, strides, offset // item)
        offset = end
    if offset != size:
        raise ValueError("it has bytes that belong to no tensor")
    return tensors


def _check_archive(path: Path, archive: zipfile.ZipFile, budget: TensorBudget) -> None:
    members = archive.infolist()
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise AdapterError(f"{str(path)!r} is a compressed archive. Unpack it, or save again.")
    pickled = sum(member.file_size for member in members if member.filename.endswith(".pkl"))
    budget.spend(path, header_bytes=pickled)
    # torch writes checksums, unless it is told not to, but does not check them.
    if any(member.CRC for member in members) and (damaged := archive.testzip()):
        raise ValueError(f"the checksum of {damaged} is wrong")


def _read_pickle(copy: FileCopy, budget: TensorBudget) -> dict[str, torch.Tensor]:
    path, size, file = copy.path, len(copy.data), io.BufferedReader(CopyReader(copy))
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            _check_archive(path, archive, budget)
    file.seek(0)
    tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    if not isinstance(tensors, Mapping) or not all(
        isinstance(key, str) and torch.is_tensor(value) and value.layout == torch.strided
        for key, value in tensors.items()
    ):
        raise AdapterError(f"{str(path)!r} is not a map of tensors. Save the adapter with PEFT.")
    # Views can spell far more values than the file stores.
    spelled = sum(tensor.numel() * tensor.itemsize for tensor in tensors.values())
    budget.spend(path, tensors=len(tensors), size=max(0, spelled - size))
    return dict(tensors)
