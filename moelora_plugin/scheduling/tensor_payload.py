"""An adapter's config and tensors as one stream of bytes, for the way from a trainer to workers.

A step waits for whatever passes through the engine's loop, so the stream goes in small pieces.
On the worker's own GPU it stays whole, and only its handle goes.
"""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from moelora_plugin.adapters import cpu_memory
from moelora_plugin.adapters.shards.matrix_store import aligned
from moelora_plugin.adapters.storage.files import SavedAdapter
from moelora_plugin.adapters.storage.tensor_files import DTYPES, wrong_dtype
from moelora_plugin.errors import AdapterError

NO_FILE = "from-memory:"  # and its name: the path in the requests for such an adapter
PIECE_BYTES = 8 * 2**20
_ALIGNMENT = 8  # also the width of the header's length
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def _as_json(value: object) -> object:
    if isinstance(value, set | frozenset):
        return sorted(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _check(key: object, tensor: object) -> None:
    if not isinstance(key, str) or not isinstance(tensor, torch.Tensor):
        raise AdapterError(
            f"The state dict has a {type(tensor).__name__} under {key!r}, where a tensor under a "
            "name is expected. Pass what peft.get_peft_model_state_dict returns."
        )
    if hasattr(tensor, "full_tensor") or tensor.layout != torch.strided:
        raise AdapterError(
            f"{key!r} is sharded or sparse. Pass whole, dense tensors, as full_tensor() gives them."
        )
    if tensor.dtype not in _DTYPE_NAMES or tensor.is_meta:
        raise wrong_dtype(key, "an empty shell" if tensor.is_meta else tensor.dtype)


def config_fields(state_dict: object, config: Any) -> Mapping[str, Any]:
    """Refuses anything but whole tensors by name, and a PEFT config or its fields."""
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping) or not isinstance(state_dict, Mapping):
        raise AdapterError(
            f"A state dict and a PEFT config are expected, not a {type(state_dict).__name__} "
            f"and a {type(config).__name__}. The config may be a LoraConfig or its dict."
        )
    for key, tensor in state_dict.items():
        _check(key, tensor)
    return fields


class TensorPayload:
    def __init__(self, state_dict: Mapping[str, torch.Tensor], config: Any) -> None:
        fields = config_fields(state_dict, config)
        self._tensors = list(state_dict.values())
        index = [(key, _DTYPE_NAMES[one.dtype], one.shape) for key, one in state_dict.items()]
        try:
            header = json.dumps([dict(fields), index], default=_as_json).encode()
        except (TypeError, ValueError) as error:
            raise AdapterError(
                f"The config could not be an adapter_config.json: {error}. Pass PEFT's own."
            ) from error
        self._header = len(header).to_bytes(_ALIGNMENT, "little") + header
        sizes = [len(self._header), *(tensor.nbytes for tensor in self._tensors)]
        self.size = sum(aligned(size, _ALIGNMENT) for size in sizes)

    @property
    def gpu(self) -> torch.device | None:
        """The one that has all the tensors."""
        devices = {tensor.device for tensor in self._tensors}
        return next((one for one in devices if len(devices) == 1 and one.type == "cuda"), None)

    def _parts(self, device: torch.device) -> Iterator[torch.Tensor]:
        yield torch.frombuffer(bytearray(self._header), dtype=torch.uint8).to(device)
        for tensor in self._tensors:
            if tensor.numel():
                values = tensor.detach().to(device).contiguous()
                yield values.as_strided([values.numel()], [1]).view(torch.uint8)

    def whole(self, device: torch.device) -> torch.Tensor:
        zeros, parts = torch.zeros(_ALIGNMENT, dtype=torch.uint8, device=device), []
        for part in self._parts(device):
            parts.append(part)
            if padding := -part.numel() % _ALIGNMENT:
                parts.append(zeros[:padding])
        return torch.cat(parts)

    def pieces(self) -> Iterator[bytes]:
        piece = bytearray()
        for values in self._parts(torch.device("cpu")):
            part, padding = values.numpy().data, bytes(-len(values) % _ALIGNMENT)
            while part:
                room = PIECE_BYTES - len(piece)
                piece += part[:room]
                part = part[room:]
                if len(piece) == PIECE_BYTES:
                    yield bytes(piece)
                    piece.clear()
            piece += padding
        if piece:
            yield bytes(piece)


class Inbox:
    """A worker's payloads."""

    def __init__(self) -> None:
        self._payloads: dict[str, tuple[torch.Tensor, int]] = {}  # and the bytes that have come

    def receive(self, label: str, size: int, piece: bytes | None) -> None:
        stream, filled = self._payloads.pop(label, (None, 0))
        if piece is not None:
            with contextlib.suppress(OSError):  # out of memory, which `take` reports
                stream = cpu_memory.reserve(size, torch.uint8) if stream is None else stream
                stream.numpy().data[filled : filled + len(piece)] = piece
                self._payloads[label] = stream, filled + len(piece)

    def receive_whole(self, label: str, stream: torch.Tensor) -> None:
        self._payloads[label] = stream, len(stream)

    def take(self, label: str) -> torch.Tensor:
        stream, filled = self._payloads.pop(label, (None, 0))
        if stream is None or filled != len(stream):
            raise AdapterError("A worker had no memory for its tensors. Remove other adapters.")
        return stream


def unpack(stream: torch.Tensor) -> SavedAdapter:
    """The tensors are views of `stream`."""
    length = int.from_bytes(stream[:_ALIGNMENT].cpu().numpy().tobytes(), "little")
    fields, index = json.loads(stream[_ALIGNMENT : _ALIGNMENT + length].cpu().numpy().tobytes())
    offset, tensors = aligned(_ALIGNMENT + length, _ALIGNMENT), {}
    typed = {name: stream.view(dtype) for name, dtype in DTYPES.items()}
    for key, dtype, shape in index:
        item, strides = (
            DTYPES[dtype].itemsize,
            [math.prod(shape[n + 1 :]) for n in range(len(shape))],
        )
        tensors[key] = typed[dtype].as_strided(shape, strides, offset // item)
        offset += aligned(math.prod(shape) * item, _ALIGNMENT)
    return SavedAdapter(fields, tensors)
