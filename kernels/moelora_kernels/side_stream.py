"""A second stream for each device, on which a shrink runs beside the host's GEMM.

Each fork waits for the main stream, so memory that is freed after a join is safe to reuse on
either stream.
"""

import contextlib
import functools
from collections.abc import Iterator

import torch


@functools.cache
def _side_stream(device: torch.device, main: torch.cuda.Stream) -> torch.cuda.Stream:
    """One for each stream that forks, so that shared experts never wait for routed ones."""
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def beside(device: torch.device, is_wanted: bool = True) -> Iterator[None]:
    if device.type != "cuda" or not is_wanted:
        yield
        return
    main = torch.cuda.current_stream(device)
    side = _side_stream(device, main)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        yield


def join(device: torch.device) -> None:
    if device.type == "cuda":
        main = torch.cuda.current_stream(device)
        main.wait_stream(_side_stream(device, main))
