"""Host memory for packed adapters.

Not torch's pinned allocator, which rounds sizes up to a power of two, clears every page on one
thread, and never returns memory to the system.
"""

import contextlib
import mmap
import weakref

import torch


def reserve(elements: int, dtype: torch.dtype) -> torch.Tensor:
    """Zeros. Only the pages that are written take memory."""
    if not elements:
        return torch.empty(0, dtype=dtype)
    pages = mmap.mmap(-1, elements * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # huge pages are quicker to fill and to pin, where allowed
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)


def _unpin(data: torch.Tensor, device: int) -> None:
    torch.cuda.synchronize(device)  # a copy to the pool may still be reading it
    torch.cuda.cudart().cudaHostUnregister(data.data_ptr())


def pin(data: torch.Tensor, owner: object) -> None:
    """For as long as `owner` lives. If the system refuses, copies to the GPU are only slower."""
    if not data.numel():
        return
    runtime = torch.cuda.cudart()
    if runtime.cudaHostRegister(data.data_ptr(), data.nbytes, 0) == runtime.cudaError.success:
        weakref.finalize(owner, _unpin, data, torch.cuda.current_device()).atexit = False
    else:
        with contextlib.suppress(RuntimeError):  # the next launch reports the error, and clears it
            torch.ones(1, device="cuda")
