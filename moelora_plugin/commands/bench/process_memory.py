"""Watch another process's memory, so that the watching does not slow it."""

from collections.abc import Callable
from pathlib import Path

_OWN_MEMORY = ("RssAnon:", "RssShmem:")  # not RssFile, which counts mapped files
_INTERVAL_SECONDS = 0.005


def own_bytes(process_id: int) -> int:
    """0 where the kernel does not tell a process's own memory from its mapped files."""
    lines = Path(f"/proc/{process_id}/status").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(_OWN_MEMORY))


def peak_bytes(process_id: int, is_done_within: Callable[[float], bool]) -> int:
    peak = 0
    while not is_done_within(_INTERVAL_SECONDS):
        peak = max(peak, own_bytes(process_id))
    return max(peak, own_bytes(process_id))
