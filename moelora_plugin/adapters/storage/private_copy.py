"""A file's bytes in memory of our own.

Not a mapping of the file, which changes under its reader, and ends the process if it is cut short.
"""

import hashlib
import io
import os
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from moelora_plugin.adapters import cpu_memory
from moelora_plugin.adapters.storage import unfinished_saves
from moelora_plugin.adapters.storage.timeouts import note_progress, on_daemon_thread
from moelora_plugin.errors import AdapterError

_Result = TypeVar("_Result")

PIECE_BYTES = 8 * 2**20
_MAX_THREADS = 8
_SPARE_BYTES = 256 * 2**20
_CHECKED_BYTES = 7 * PIECE_BYTES  # free memory is checked this often, by each thread in turn


def _for_each_piece(size: int, work: Callable[[int], _Result]) -> list[_Result]:
    """On several threads: reading and hashing both run without the interpreter lock."""
    starts = range(0, size, PIECE_BYTES)
    threads = min(_MAX_THREADS, len(os.sched_getaffinity(0)), len(starts))
    if threads < 2:
        return list(map(work, starts))

    def do_share(first: int) -> list[_Result]:
        return list(map(work, starts[first::threads]))

    shares = [on_daemon_thread(partial(do_share, first)) for first in range(threads)]
    wait(shares)  # for all, before an error closes their file
    return [shares[n % threads].result()[n // threads] for n in range(len(starts))]


@dataclass(frozen=True)
class FileCopy:
    path: Path
    data: torch.Tensor  # of bytes

    def digest(self) -> bytes:
        data = self.data.numpy().data
        pieces = _for_each_piece(
            len(data), lambda start: hashlib.sha256(data[start : start + PIECE_BYTES]).digest()
        )
        return hashlib.sha256(b"".join(pieces)).digest()


def check_memory(path: Path, size: int) -> None:
    """Or the kernel would end the engine. A small file makes no difference to that."""
    if size > PIECE_BYTES and size + _SPARE_BYTES > (available := cpu_memory.available()):
        raise AdapterError(
            f"Reading {str(path)!r} needs {size:,} more bytes of CPU memory, and {available:,} "
            "are free. Unload other adapters, or lower MOELORA_HOST_GB."
        )


def _copy_piece(path: Path, descriptor: int, into: memoryview, start: int) -> None:
    if start and not start % _CHECKED_BYTES:  # again, since other workers copy it too
        check_memory(path, len(into) - start)
    piece, filled = into[start : start + PIECE_BYTES], 0
    while filled < len(piece):
        if not (count := os.preadv(descriptor, [piece[filled:]], start + filled)):
            raise unfinished_saves.changed(path)
        filled += count
        note_progress()


def copy_file(path: Path, size: int) -> FileCopy:
    check_memory(path, size)
    data = cpu_memory.reserve(size, torch.uint8)
    with path.open("rb", buffering=0) as file:
        _for_each_piece(size, partial(_copy_piece, path, file.fileno(), data.numpy().data))
    return FileCopy(path, data)


class CopyReader(io.RawIOBase):
    """A copy as a file. BytesIO would copy it all again, and hold the interpreter lock for that."""

    def __init__(self, copy: FileCopy) -> None:
        self._bytes, self._position = copy.data.numpy(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self._bytes))[whence]
        if position < 0:
            raise OSError("a position lies before its start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        into = np.frombuffer(buffer, np.uint8)
        part = self._bytes[self._position : self._position + len(into)]
        into[: len(part)] = part
        self._position += len(part)
        return len(part)
