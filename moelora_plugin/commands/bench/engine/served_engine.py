"""What the drivers of both hosts do alike: one server and its client, in a process of their own."""

import gc
import statistics
import time
from abc import ABC, abstractmethod
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import requests

from moelora_plugin import settings
from moelora_plugin.commands.bench.engine.cases import Case
from moelora_plugin.commands.bench.engine.scenarios import EngineSpec
from moelora_plugin.commands.bench.presets import SLOTS
from moelora_plugin.commands.bench.results import EngineFacts, Serving
from moelora_plugin.commands.serving import free_port

# To time a step. With a chunk for each token, the HTTP server would lag behind a large batch.
CHUNK_TOKENS = 8
_WARM_UP = Case("warm-up", "total", SLOTS, SLOTS, 32, 4)


def figure_of(case: Case, step_seconds: float, first_tokens: list[float], seconds: float) -> float:
    """In milliseconds, as `first_tokens` are."""
    if case.figure == "first token":
        return statistics.median(first_tokens)
    return 1e3 * (step_seconds if case.figure == "step" else seconds)


class ServedEngine(ABC):
    routes: str  # what comes before `/load_lora_adapter`

    def __init__(self) -> None:
        self.adapters: list[str] = []
        self.headers: dict[str, str] = {}

    @abstractmethod
    def launch(self, spec: EngineSpec, model: Path, shared_weights: bytes | None) -> BaseProcess:
        """The server, started."""

    @abstractmethod
    def on_worker(self, method: str) -> Any:
        """Calls a method of the probe in the process that holds the model."""

    @abstractmethod
    def logprobs(self, adapter: str | None, prompt: list[int]) -> list[float]: ...

    @abstractmethod
    def measure(self, case: Case, with_adapters: bool, seed: int) -> tuple[float, Serving]:
        """The case's figure in milliseconds, and the rest of what the host's own client finds."""

    def start(self, spec: EngineSpec, model: Path, shared_weights: bytes | None) -> int:
        """Returns the id of the process that holds the model."""
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        began, server = time.perf_counter(), self.launch(spec, model, shared_weights)
        while not self._is_up():
            server.join(0.2)
            if not server.is_alive():
                raise RuntimeError("The server stopped as it started.")
        self._start_seconds = time.perf_counter() - began
        self.on_worker("finish_random_weights")
        state = self.on_worker("state")
        if state["has_moelora_layers"] != settings.is_selected(spec.host):
            variable = f"{spec.host.upper()}_PLUGINS"
            raise RuntimeError(f"The plugin did not load. Name moelora in {variable}, or unset it.")
        return state["process"]

    def _is_up(self) -> bool:
        try:
            return requests.get(f"{self.url}/health").ok
        except requests.ConnectionError:
            return False

    def post(self, route: str, **body: Any) -> requests.Response:
        answer = requests.post(self.url + route, json=body, headers=self.headers)
        if not answer.ok:
            raise RuntimeError(f"{route} gave {answer.status_code}: {answer.text}")
        return answer

    def unload(self) -> None:
        while self.adapters:
            self.post(f"{self.routes}/unload_lora_adapter", lora_name=self.adapters.pop())

    def load(self, folder: Path) -> float:
        """Seconds, into the next slot."""
        self.adapters.append(name := f"adapter{len(self.adapters)}")
        start = time.perf_counter()
        self.post(f"{self.routes}/load_lora_adapter", lora_name=name, lora_path=str(folder))
        self.on_worker("wait_for_gpu")
        return time.perf_counter() - start

    def get_ready(self, adapters: list[Path]) -> EngineFacts:
        """Fills the slots that are still empty."""
        for folder in adapters[len(self.adapters) :]:
            self.load(folder)
        for with_adapters in {False, bool(adapters)}:
            self.measure(_WARM_UP, with_adapters, seed=0)
        gc.freeze()  # as `vllm bench serve` does, or the client's full collections would be timed
        (request,) = Case("scoring", "total", 1, 1, 256, 1).draw(0)
        self.on_worker("watch_routing")
        base = self.logprobs(None, request.prompt)
        experts_met = self.on_worker("experts_met")["share"]
        # An engine that skipped its adapters would be fast too.
        adapted = self.logprobs(self.adapters[0], request.prompt) if adapters else base
        effect = statistics.mean(abs(a - b) for a, b in zip(adapted, base, strict=True))
        state, seconds = self.on_worker("state"), round(self._start_seconds, 1)
        return EngineFacts(
            state["gpu_bytes"], round(effect, 4), round(experts_met, 4), seconds, state["backend"]
        )
