"""Time GPU work under CUDA graphs."""

import statistics
from collections.abc import Callable, Mapping, Sequence

import torch


def bytes_per_microsecond() -> float:
    """The card's memory bandwidth, from a large copy: bytes read plus bytes written."""
    source = torch.ones(1 << 30, dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    # Not under a graph, where a copy goes to the slower copy engines.
    return (
        2 * source.nbytes / median_microseconds({"copy": lambda: target.copy_(source)}, 9)["copy"]
    )


def capture(calls: Sequence[Callable[[], object]]) -> torch.cuda.CUDAGraph:
    """On the current stream unless that is the default one, which cannot be captured."""
    calls[0]()  # compiles, and sizes the workspaces
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    if stream == torch.cuda.default_stream():
        stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    # Not torch.cuda.graph, which collects garbage each time: seconds, in a process with vLLM.
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph


def median_microseconds(runs: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """The runs take turns, so that a drifting clock meets them all alike."""
    marks: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in runs}
    for run in runs.values():
        run()
    for _ in range(repeats):
        for name, run in runs.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            run()
            end.record()
            marks[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: 1e3 * statistics.median(start.elapsed_time(end) for start, end in pairs)
        for name, pairs in marks.items()
    }
