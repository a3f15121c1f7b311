"""An adapter's config and tensors as one stream of bytes, for the way from a trainer to workers.

A step waits for whatever passes through the engine's loop, so the stream goes in small pieces.
On the worker's own GPU it stays whole, and only its handle goes. Tensors of one shape and type
lie together, since an adapter may have tens of thousands, and a torch call for each is too slow.
"""

import contextlib
import dataclasses
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any

import msgspec
import torch

from moelora_plugin.adapters import cpu_memory
from moelora_plugin.adapters.pacing import give_way
from moelora_plugin.adapters.shards.matrix_store import aligned
from moelora_plugin.adapters.storage.files import SavedAdapter
from moelora_plugin.adapters.storage.tensor_files import DTYPES, wrong_dtype
from moelora_plugin.errors import AdapterError

NO_FILE = "from-memory:"  # and its name: the path in the requests for such an adapter
PIECE_BYTES = 8 * 2**20
_ALIGNMENT = 16  # also the width of the header's length
_KIND = attrgetter("dtype", "shape", "device", "layout")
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


def _keys_by_kind(state_dict: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """Refuses anything but whole tensors by name."""
    classes = set(map(type, state_dict)), set(map(type, state_dict.values()))
    if not (classes[0] <= {str} and classes[1] <= {torch.Tensor, torch.nn.Parameter}):
        for key, tensor in state_dict.items():
            _check(key, tensor)
    groups = defaultdict(list)
    for key, kind in zip(state_dict, map(_KIND, state_dict.values()), strict=True):
        groups[kind].append(key)
    for first, *_ in groups.values():
        _check(first, state_dict[first])
    return list(groups.values())


def config_fields(state_dict: object, config: Any) -> Mapping[str, Any]:
    """Refuses anything but a map, and a PEFT config or its fields."""
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping) or not isinstance(state_dict, Mapping):
        raise AdapterError(
            f"A state dict and a PEFT config are expected, not a {type(state_dict).__name__} "
            f"and a {type(config).__name__}. The config may be a LoraConfig or its dict."
        )
    return fields


class TensorPayload:
    def __init__(self, state_dict: Mapping[str, torch.Tensor], config: Any) -> None:
        fields, names = config_fields(state_dict, config), _keys_by_kind(state_dict)
        self._groups = [[state_dict[key] for key in keys] for keys in names]
        index = [
            (_DTYPE_NAMES[group[0].dtype], list(group[0].shape), keys)
            for group, keys in zip(self._groups, names, strict=True)
        ]
        try:
            # Python's own encoder takes milliseconds over the names.
            parts = json.dumps(dict(fields), default=_as_json).encode(), msgspec.json.encode(index)
        except (TypeError, ValueError) as error:
            raise AdapterError(
                f"The config could not be an adapter_config.json: {error}. Pass PEFT's own."
            ) from error
        self.header = b"[%b,%b]" % parts
        sizes = [len(self.header), *(len(group) * group[0].nbytes for group in self._groups)]
        self.size = _ALIGNMENT + sum(aligned(size, _ALIGNMENT) for size in sizes)

    @property
    def device(self) -> torch.device | None:
        """The one that has all the tensors."""
        devices = {group[0].device for group in self._groups}
        return devices.pop() if len(devices) == 1 else None

    def _start(self) -> torch.Tensor:
        start = bytearray(len(self.header).to_bytes(_ALIGNMENT, "little")) + self.header
        return torch.frombuffer(start + bytes(-len(start) % _ALIGNMENT), dtype=torch.uint8)

    @torch.no_grad()
    def whole(self) -> torch.Tensor:
        """On `device`."""
        stream = torch.zeros(self.size, dtype=torch.uint8, device=self.device)
        offset = len(start := self._start())
        stream[:offset] = start
        for group in self._groups:
            if size := len(group) * group[0].nbytes:
                target = stream[offset : offset + size].view(group[0].dtype)
                join = torch.cat if group[0].ndim else torch.stack
                join(group, out=target.view(-1, *group[0].shape[1:]))
            offset += aligned(size, _ALIGNMENT)
        return stream

    def _parts(self) -> Iterator[memoryview]:
        yield self._start().numpy().data
        for group in self._groups:
            for tensor in group if group[0].numel() else ():
                values = tensor.detach().cpu().contiguous()
                yield values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data
            yield memoryview(bytes(-len(group) * group[0].nbytes % _ALIGNMENT))

    def pieces(self) -> Iterator[bytes]:
        piece = bytearray()
        for part in self._parts():
            while part:
                room = PIECE_BYTES - len(piece)
                piece += part[:room]
                part = part[room:]
                if len(piece) == PIECE_BYTES:
                    yield bytes(piece)
                    piece.clear()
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


def header_of(stream: torch.Tensor) -> bytes:
    """The config, and the name, shape and type of each tensor."""
    length = int.from_bytes(stream[:_ALIGNMENT].cpu().numpy().tobytes(), "little")
    return stream[_ALIGNMENT : _ALIGNMENT + length].cpu().numpy().tobytes()


def unpack(stream: torch.Tensor, header: bytes = b"") -> SavedAdapter:
    """The tensors are views of `stream`, which needs no values if its header is given."""
    fields, index = json.loads(header := header or header_of(stream))
    offset, tensors = _ALIGNMENT + aligned(len(header), _ALIGNMENT), {}
    for dtype, shape, keys in index:
        size = len(keys) * math.prod(shape) * DTYPES[dtype].itemsize
        group = stream[offset : offset + size].view(DTYPES[dtype]).view(len(keys), *shape)
        for at, key in enumerate(keys):
            give_way()
            tensors[key] = group[at]
        offset += aligned(size, _ALIGNMENT)
    return SavedAdapter(fields, tensors)
