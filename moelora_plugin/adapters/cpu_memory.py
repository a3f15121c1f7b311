"""CPU memory for packed adapters.

Not torch's pinned allocator, which rounds sizes up to a power of two, clears every page on one
thread, and never returns memory to the system.
"""

import contextlib
import mmap
import weakref
from pathlib import Path

import psutil
import torch

from moelora_plugin.adapters.pacing import give_way

# Pinning and copying go piece by piece, since each call holds up the steps that run beside it.
_PIECE_BYTES = 32 * 2**20
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_CGROUP_HELD = (("anon", "shmem"), ("total_rss", "total_shmem"))


def limit() -> int:
    """The bytes of the machine, or of the container if it has fewer."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def available() -> int:
    """The bytes that can still be taken, counting those that only cache files."""
    amounts = [psutil.virtual_memory().available]
    for path, held in zip(map(Path, _CGROUP_LIMITS), _CGROUP_HELD, strict=True):
        with contextlib.suppress(OSError, ValueError, KeyError):
            most, lines = int(path.read_text()), path.with_name("memory.stat").read_text()
            figures = dict(line.split() for line in lines.splitlines())
            amounts.append(most - sum(int(figures[name]) for name in held))
    return min(amounts)


def reserve(elements: int, dtype: torch.dtype) -> torch.Tensor:
    """Zeros. Only the pages that are written take memory."""
    if not elements:
        return torch.empty(0, dtype=dtype)
    pages = mmap.mmap(-1, elements * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # huge pages are quicker to fill and to pin, where allowed
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)


def pieces(data: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """As they are pinned. One copy must not span two."""
    return data.split(_PIECE_BYTES // data.itemsize) if data.numel() else ()


def _unpin(pinned: list[torch.Tensor], device: int) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # a copy to the pool may still be reading it
        for piece in pinned:
            torch.cuda.cudart().cudaHostUnregister(piece.data_ptr())


def pin(data: torch.Tensor, owner: object) -> None:
    """For as long as `owner` lives. If the system refuses, copies to the GPU are only slower."""
    runtime, pinned = torch.cuda.cudart(), list[torch.Tensor]()
    weakref.finalize(owner, _unpin, pinned, torch.cuda.current_device()).atexit = False
    for piece in pieces(data):
        give_way()
        if runtime.cudaHostRegister(piece.data_ptr(), piece.nbytes, 0) != runtime.cudaError.success:
            with contextlib.suppress(RuntimeError):  # the next launch reports and clears the error
                torch.ones(1, device="cuda")
            return
        pinned.append(piece)


def copy_of(source: torch.Tensor, owner: object) -> torch.Tensor:
    """Of a flat tensor. From a GPU, it is pinned for as long as `owner` lives."""
    data = reserve(len(source), source.dtype)
    if source.is_cuda:
        pin(data, owner)
    for target, piece in zip(pieces(data), pieces(source), strict=True):
        give_way()
        target.copy_(piece)
    return data
