"""Second streams, on which a shrink runs beside the host's kernels.

Each fork waits for the main stream, so memory that is freed after a join is safe to reuse on
either stream.
"""

import contextlib
import functools
from dataclasses import dataclass

import torch


@functools.cache
def _stream(main: torch.cuda.Stream, priority: int) -> torch.cuda.Stream:
    """One for each stream that forks, so that shared experts never wait for routed ones."""
    return torch.cuda.Stream(main.device, priority)


@dataclass(frozen=True)
class SideStream:
    """Does nothing off a GPU."""

    priority: int

    def fork(self, device: torch.device) -> None:
        """What is launched `beside` from now on waits only for what has been launched so far."""
        if device.type == "cuda":
            main = torch.cuda.current_stream(device)
            _stream(main, self.priority).wait_stream(main)

    def beside(self, device: torch.device) -> contextlib.AbstractContextManager:
        if device.type != "cuda":
            return contextlib.nullcontext()
        return torch.cuda.stream(_stream(torch.cuda.current_stream(device), self.priority))

    def join(self, device: torch.device) -> None:
        if device.type == "cuda":
            main = torch.cuda.current_stream(device)
            main.wait_stream(_stream(main, self.priority))


# A linear layer's GEMM is as short as its shrink, which must therefore start at once.
LINEAR_SIDE = SideStream(priority=-1)
# The host's own sort needs whole SMs, and would wait for a shrink that took them first.
EXPERTS_SIDE = SideStream(priority=0)
