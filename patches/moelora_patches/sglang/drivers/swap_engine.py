"""One SGLang server and its client, in a process that the benchmark's swap level drives."""

import asyncio
import gc
import json
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import requests
from prometheus_client.parser import text_string_to_metric_families

from moelora_patches.sglang.drivers.bench_engine import BenchEngine
from moelora_plugin.commands.bench.engine.cases import Case, Request
from moelora_plugin.commands.bench.engine.scenarios import Adapter, EngineSpec
from moelora_plugin.commands.bench.swap.gaps import longest_gap
from moelora_plugin.commands.bench.swap.plan import SCORED_TOKENS, Decoding, Setup, adapter_bytes
from moelora_plugin.commands.bench.worker import serve

_SPARE_POSITIONS = 8  # SGLang refuses a request that comes closer to its limit
_UNLOAD_SECONDS = 0.5  # an adapter is freed in the background, which must not reach a timing


def _prompts(count: int, length: int) -> list[list[int]]:
    return [one.prompt for one in Case("stall", "step", count, count, length, 1).draw(0)]


class _Streams:
    """Requests that decode side by side, and the times at which their tokens arrive."""

    def __init__(self, answer: requests.Response, count: int) -> None:
        answer.raise_for_status()
        self._lines = answer.iter_lines(2**20)  # a chunk of HTTP comes at once, however short
        self.arrivals: list[list[float]] = [[] for _ in range(count)]

    def until(self, is_done: Callable[[], bool]) -> float:
        while not is_done():
            if line := next(self._lines):
                now, chunk = time.perf_counter(), json.loads(line.removeprefix(b"data:"))
                if "error" in chunk or chunk["meta_info"]["finish_reason"]:
                    raise RuntimeError(f"A request ended before the load did: {line[-500:]!r}")
                self.arrivals[chunk["index"]].append(now)
        return time.perf_counter()

    def after(self, steps: int) -> float:
        goal = max(map(len, self.arrivals)) + steps
        return self.until(lambda: min(map(len, self.arrivals)) >= goal)

    def beside(self, action: Callable[[], object]) -> float:
        """The seconds that it took."""

        def timed() -> float:
            start = time.perf_counter()
            action()
            return time.perf_counter() - start

        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(timed)
            self.until(running.done)
        return running.result()


class SwapEngine:
    def start(self, setup: Setup, model: Path) -> None:
        assert setup.peer
        clients = setup.requests + 1  # for the first request with the new adapter
        case = Case("stall", "step", clients, clients, 0, setup.length)  # sizes the KV cache
        adapters = (Adapter(setup.model, setup.max_rank, on_attention=True),)
        spec = EngineSpec(
            setup.kind,
            setup.model,
            (case,),
            adapters,
            setup.max_rank,
            host="sglang",
            peer=setup.peer,
        )
        self._setup = setup
        self._server = BenchEngine(
            max_device_loras=setup.max_loras, enable_metrics=setup.has_metrics
        )
        # A server keeps files beside its model.
        self._server.start(
            spec, shutil.copytree(model, model.with_name(f"{setup.kind}-model")), None
        )

    def _figures(self) -> dict[str, int]:
        """moelora's own metrics."""
        page = text_string_to_metric_families(requests.get(f"{self._server.url}/metrics").text)
        ours = (one for one in page if one.name.startswith("moelora_"))
        return {one.name.removeprefix("moelora_"): int(one.samples[0].value) for one in ours}

    def load(self, folders: list[Path], checked: int) -> list[float]:
        """Returns how far the first `checked` move logprobs."""
        server, (prompt,) = self._server, _prompts(1, SCORED_TOKENS)
        for folder in folders:
            server.load(folder)
        names = None, *server.adapters[:checked]
        base, *adapted = (np.array(server.logprobs(name, prompt)) for name in names)
        gc.freeze()  # a full collection in this client would show as a gap
        return [round(float(abs(one - base).mean()), 4) for one in adapted]

    def _use(self, prompt: list[int], folder: Path | None = None) -> None:
        """One token from the last adapter. Only a request brings a new one to the GPU."""
        server = self._server
        if folder:
            server.adapters.append("new")
            server.post("/load_lora_adapter", lora_name="new", lora_path=str(folder))
        body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 1}}
        server.post("/generate", **body, lora_path=server.adapters[-1])

    def decode_beside_load(self, decoding: Decoding, folder: Path | None) -> tuple[float, ...]:
        """Milliseconds: the longest gap during the load, the longest before, and its own time."""
        server, count = self._server, decoding.requests
        tokens = decoding.length - decoding.prompt - _SPARE_POSITIONS
        prompts = _prompts(count, decoding.prompt)
        sampling: Any = {"temperature": 0, "ignore_eos": True, "max_new_tokens": tokens}
        body = {"input_ids": prompts, "sampling_params": sampling, "stream": True}
        body["lora_path"] = server.adapters[0]
        with requests.post(f"{server.url}/generate", json=body, stream=True) as answer:
            streams = _Streams(answer, count)
            settled = streams.after(decoding.settling_steps)
            streams.beside(lambda: self._use(prompts[0]))  # so that the floor has a prefill too
            start = streams.after(decoding.quiet_steps)
            taken = streams.beside(lambda: self._use(prompts[0], folder))
            end = streams.after(decoding.settling_steps)
            server.post("/abort_request", abort_all=True)
        if folder:
            server.post("/unload_lora_adapter", lora_name=server.adapters.pop())
        time.sleep(_UNLOAD_SECONDS)
        gaps = (longest_gap(streams.arrivals, *span) for span in ((start, end), (settled, start)))
        return tuple(round(1e3 * seconds, 3) for seconds in (*gaps, taken))

    def fill_pool(self, folder: Path) -> tuple[int, int, int]:
        """Loads until one is evicted. Returns the adapters and bytes before that, and the size."""
        self._server.unload()
        resident = used = 0
        for _ in range(self._setup.max_loras):
            self._server.load(folder)
            self._use(_prompts(1, SCORED_TOKENS)[0])
            if (now := self._figures())["resident_adapters"] <= resident:
                break
            resident, used = now["resident_adapters"], now["pool_used_bytes"]
        return resident, used, self.reserved_bytes()

    def serve(self, drawn: list[Request]) -> tuple[float, float]:
        """New tokens in a second, and the longest wait for a first token, in seconds."""
        case = Case("zipf", "total", len(drawn), self._setup.requests, 0, 0)
        start, found = time.perf_counter(), asyncio.run(self._server.send_all(case, drawn, True))
        seconds = time.perf_counter() - start
        for asked, one in zip(drawn, found, strict=True):
            if not (one.success and one.ttft and one.output_len == asked.new_tokens):
                raise RuntimeError(f"A request ended early: {one.error}")
        tokens = sum(one.new_tokens for one in drawn)
        return round(tokens / seconds, 3), round(max(one.ttft for one in found), 3)

    def evictions(self) -> int | None:
        return self._figures().get("evictions")

    def reserved_bytes(self) -> int:
        setup, figures = self._setup, self._figures()
        if setup.kind == "stock":  # it reports none, and gives each slot the highest rank
            return setup.max_loras * adapter_bytes(setup.model, setup.max_rank)
        return figures["pool_used_bytes"] + figures["pool_free_bytes"]


if __name__ == "__main__":
    os.environ["no_proxy"] = "127.0.0.1"
    serve(SwapEngine())
