"""Time real engines. The base engine stays up, and each LoRA engine in turn alternates with it."""

import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from moelora_plugin.bench import checkpoint, host_memory
from moelora_plugin.bench.presets import PRESETS, SLOTS, Preset
from moelora_plugin.bench.results import EngineFacts, EngineRow, EngineRun, LoadRow
from moelora_plugin.bench.workload import DTYPE
from moelora_plugin.errors import SetupError

NO_ADAPTER = "moelora, no adapter"
# Two generations that differ only in length; the difference is pure decoding.
SHORT, LONG = 8, 72


@dataclass(frozen=True)
class Case:
    name: str
    requests: int
    prompt: int
    is_decode: bool

    def adapter_bytes(self, preset: Preset, rank: int) -> float:
        """For one layer and step: each (adapter, expert) that uniform routing should meet."""
        adapters = min(SLOTS, self.requests)
        tokens_each = self.requests * (1 if self.is_decode else self.prompt) / adapters
        met = preset.experts * (1 - (1 - preset.top_k / preset.experts) ** tokens_each)
        return adapters * met * preset.adapter_elements(rank) * DTYPE.itemsize


CASES = [
    *(Case(f"decode, batch {size}", size, 32, is_decode=True) for size in (1, 8, 32, 128)),
    Case("prefill, 8192 tokens", 8, 1024, is_decode=False),
]


class Engine:
    """A process of its own, since the plugin is selected for a whole process."""

    def __init__(self, name: str, scratch: Path) -> None:
        self.name, self._log = name, scratch / f"{name}.log"
        self._pipe, theirs = multiprocessing.Pipe()
        with self._log.open("wb") as log, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "moelora_patches.vllm.bench.engine", str(theirs.fileno())],
                env={**os.environ, "MOELORA": "1" if name == "moelora" else "0"},
                pass_fds=[theirs.fileno()],
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def ask(self, method: str, *arguments: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # `answer` reports it, with the log
            self._pipe.send((method, arguments))

    def answer(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            print(self._log.read_text(errors="replace")[-6000:], file=sys.stderr)
            raise SetupError(
                f"The {self.name} engine stopped; the end of its log is above. "
                "If it ran out of memory, lower --layers."
            ) from None

    def load(self, adapter: checkpoint.AdapterFile) -> LoadRow:
        """Into every slot, in place of what was there."""
        seconds, peak, process = [], 0, self._process.pid
        self.ask("unload")
        self.answer()
        for slot in range(SLOTS):
            before = host_memory.own_bytes(process)
            self.ask("load", str(adapter.folder), slot)
            peak = max(peak, host_memory.peak_bytes(process, self._pipe.poll) - before)
            seconds.append(self.answer())
        median = round(statistics.median(seconds), 3)
        return LoadRow(self.name, adapter.tensors, adapter.size, median, peak)

    def facts(self) -> EngineFacts:
        self.ask("facts")
        return EngineFacts(**self.answer())

    def milliseconds(self, case: Case, with_adapters: bool, seed: int) -> float:
        def generate(new_tokens: int) -> float:
            self.ask("generate", case.requests, case.prompt, new_tokens, with_adapters, seed)
            return self.answer()

        if case.is_decode:
            return (generate(LONG) - generate(SHORT)) / (LONG - SHORT)
        return statistics.median(generate(1) for _ in range(3))

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


def _alternate(
    turns: dict[str, tuple[Engine, bool]], repeats: int, progress: tqdm
) -> dict[Case, dict[str, list[float]]]:
    times: dict[Case, dict[str, list[float]]] = {c: {name: [] for name in turns} for c in CASES}
    for case in CASES:
        for repeat in range(repeats + 1):  # the first warms up
            names = list(turns)
            for name in names[repeat % len(names) :] + names[: repeat % len(names)]:
                engine, with_adapters = turns[name]
                milliseconds = engine.milliseconds(case, with_adapters, seed=repeat)
                if repeat:
                    times[case][name].append(milliseconds)
        progress.update()
    return times


def run(
    preset_name: str, layers: int | None, rank: int, repeats: int, bandwidth: float
) -> EngineRun:
    preset = PRESETS[preset_name]
    layers = layers or preset.engine_layers
    base_times: dict[Case, list[float]] = {case: [] for case in CASES}
    shares: dict[Case, dict[str, float]] = {case: {} for case in CASES}
    facts, loads = {}, []
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="moelora-bench-")))
        progress = stack.enter_context(tqdm(total=3 + 2 * len(CASES), desc="engine", disable=None))
        base, *contenders = (Engine(name, scratch) for name in ("base", "moelora", "stock"))
        for engine in (base, *contenders):
            stack.callback(engine.stop)
        model = scratch / "model"
        checkpoint.write_model(model, preset, layers)
        # The first has about a tenth of the tensors, to show how the time to load grows.
        adapters = [
            checkpoint.write_adapter(scratch / name, preset, depth, rank)
            for name, depth in (("small", max(1, round(layers / 10))), ("whole", layers))
        ]

        starting = [base]
        base.ask("start", str(model), None)
        for engine in contenders:
            engine.ask("start", str(model), rank)
            for started in (*starting, engine):
                started.answer()
                progress.update()
            loads += [engine.load(adapter) for adapter in adapters]
            facts.update({started.name: started.facts() for started in (*starting, engine)})
            starting = []
            turns = {"base": (base, False), engine.name: (engine, True)}
            if engine.name == "moelora":
                turns[NO_ADAPTER] = (engine, False)
            for case, times in _alternate(turns, repeats, progress).items():
                reference = times.pop("base")
                base_times[case] += reference
                for name, values in times.items():
                    ratios = [b / value for b, value in zip(reference, values, strict=True)]
                    shares[case][name] = round(statistics.median(ratios), 4)
            engine.stop()

    rows = []
    for case in CASES:
        base_ms = statistics.median(base_times[case])
        read_ms = layers * case.adapter_bytes(preset, rank) / bandwidth / 1e3
        limit = round(base_ms / (base_ms + read_ms), 4)
        rows.append(EngineRow(case.name, round(base_ms, 3), {**shares[case], "limit": limit}))
    return EngineRun(preset_name, layers, rank, SLOTS, repeats, rows, facts, loads)
