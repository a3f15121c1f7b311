"""A stream of bytes on a GPU, as plain values with which another process can map it."""

from typing import Any

import torch
from torch.multiprocessing import reductions

Handle = list[Any]


def gpu_id(device: torch.device) -> str:
    """The same in every process, whichever GPUs it sees."""
    return str(torch.cuda.get_device_properties(device).uuid)


def share(stream: torch.Tensor) -> Handle:
    """Its memory is kept until the mapping is freed, or else until `release`."""
    _, arguments = reductions.reduce_tensor(stream)
    return [len(stream), *arguments[7:]]  # the earlier ones give its type, shape and device


def open_shared(handle: Handle, device: torch.device) -> torch.Tensor:
    size, *shared = handle
    layout = torch.Tensor, torch.Size([size]), (1,), 0, torch.storage.TypedStorage, torch.uint8
    return reductions.rebuild_cuda_tensor(*layout, device.index, *shared)


def release(handle: Handle) -> None:
    """For a handle that nobody has opened."""
    *_, counter_file, counter, _, _ = handle
    torch.UntypedStorage._release_ipc_counter(counter_file, counter)
