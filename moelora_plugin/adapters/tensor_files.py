"""Map one file of tensors into memory, within limits."""

import functools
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
from moelora_plugin.errors import AdapterError
from moelora_plugin.tools.terminal import printable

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


def read_tensor_file(path: Path, budget: TensorBudget) -> dict[str, torch.Tensor]:
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise AdapterError(f"{str(path)!r} is a Git LFS pointer. Run `git lfs pull` there.")
    size = path.stat().st_size
    budget.spend(path, size=size)
    try:
        if path.suffix != ".safetensors":
            return _read_pickle(path, size, budget)
        header_bytes = int.from_bytes(start[:8], "little")
        budget.spend(path, header_bytes=min(header_bytes, size))
        return _map_safetensors(path, 8 + header_bytes, size, budget)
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


def _read_header(path: Path, end: int) -> dict[str, Any]:
    """Not through safetensors, which would hold the interpreter lock, and so the engine's steps,
    for the whole header. The hook lets other threads in after each entry."""

    def hook(entry: dict[str, Any]) -> dict[str, Any]:
        give_way()
        return entry

    with path.open("rb") as file:
        header = json.loads(file.read(end)[8:].decode(), object_hook=hook)
    header.pop("__metadata__", None)
    return header


def _map_safetensors(
    path: Path, offset: int, size: int, budget: TensorBudget
) -> dict[str, torch.Tensor]:
    if offset > size:
        raise ValueError("it ends within its header")
    header, first = _read_header(path, offset), offset
    budget.spend(path, tensors=len(header))
    raw = torch.from_file(str(path), size=size, dtype=torch.uint8)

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


def _read_pickle(path: Path, size: int, budget: TensorBudget) -> dict[str, torch.Tensor]:
    is_zip = zipfile.is_zipfile(path)
    if is_zip:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            raise AdapterError(f"{str(path)!r} is a compressed archive. Unpack it, or save again.")
        pickled = sum(member.file_size for member in members if member.filename.endswith(".pkl"))
        budget.spend(path, header_bytes=pickled)
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    if not isinstance(tensors, Mapping) or not all(
        isinstance(key, str) and torch.is_tensor(value) and value.layout == torch.strided
        for key, value in tensors.items()
    ):
        raise AdapterError(f"{str(path)!r} is not a map of tensors. Save the adapter with PEFT.")
    # Views can spell far more values than the file stores.
    spelled = sum(tensor.numel() * tensor.itemsize for tensor in tensors.values())
    budget.spend(path, tensors=len(tensors), size=max(0, spelled - size))
    return dict(tensors)
