"""A stock engine and a moelora engine, each in processes of its own."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moelora_plugin.commands.bench.swap.plan import Setup
from moelora_plugin.commands.bench.weights import checkpoint
from moelora_plugin.commands.bench.worker import Worker, WorkerStoppedError, engine_variables

_ON_VLLM = "moelora_patches.vllm.drivers.bench.swap_engine"
_ON_SGLANG = "moelora_patches.sglang.drivers.swap_engine"


class Pair:
    """An engine that stops is dropped from `running` and added to `failures`."""

    def __init__(self, setups: list[Setup], folder: Path, failures: list[str]) -> None:
        """Imports the host, which takes long but needs no GPU memory."""
        self.setups = {setup.kind: setup for setup in setups}
        self.running: dict[str, Worker] = {}
        self._folder, self._failures = folder, failures
        folder.mkdir()
        checkpoint.write_model(folder / "model", setups[0].model)
        for kind, setup in self.setups.items():
            variables = engine_variables(kind, folder / kind, setup.pool_bytes)
            variables["MOELORA_HOST_GB"] = str(setup.cpu_bytes / 2**30)
            variables["VLLM_RPC_BASE_PATH"] = str(folder)  # a killed engine leaves its sockets
            module = _ON_SGLANG if setup.peer else _ON_VLLM
            self.running[kind] = Worker(module, folder / f"{kind}.log", variables, has_group=True)

    def ask_to_start(self) -> None:
        for kind, engine in self.running.items():
            engine.ask("start", self.setups[kind], self._folder / "model")

    def answers(self) -> dict[str, Any]:
        answers = {}
        for kind, engine in list(self.running.items()):
            with self._watching(kind):
                answers[kind] = engine.answer()
        return answers

    def side_by_side(self, method: str, *arguments: object) -> dict[str, Any]:
        """For what is not timed."""
        for engine in self.running.values():
            engine.ask(method, *arguments)
        return self.answers()

    def alone(self, kind: str, method: str, *arguments: object) -> Any:
        """None if that engine has stopped."""
        if kind in self.running:
            with self._watching(kind):
                return self.running[kind].call(method, *arguments)
        return None

    def in_turns(self, method: str, arguments: list[tuple]) -> dict[str, list[Any]]:
        """One call for each entry of `arguments`, with the other engine first each time."""
        answers: dict[str, list[Any]] = {kind: [] for kind in self.running}
        for repeat, own in enumerate(arguments):
            for kind in sorted(answers, reverse=bool(repeat % 2)):
                answers[kind].append(self.alone(kind, method, *own))
        return {kind: answers[kind] for kind in self.running}

    def close(self) -> None:
        while self.running:
            self.running.popitem()[1].stop()

    @contextlib.contextmanager
    def _watching(self, kind: str) -> Iterator[None]:
        try:
            yield
        except WorkerStoppedError as log:
            print(f"A {kind} engine stopped. The end of its log:\n{log}", file=sys.stderr)
            self.running.pop(kind).stop()
            self._failures.append(
                f"in level swap, the {kind} engine of the {self._folder.name} part stopped. "
                "If it ran out of memory, lower --layers"
            )
