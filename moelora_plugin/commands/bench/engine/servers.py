"""The benchmark's engines. Each is a process, since the plugin is selected for a whole process."""

import contextlib
import itertools
import statistics
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from moelora_plugin.commands.bench import process_memory
from moelora_plugin.commands.bench.engine.scenarios import Adapter, EngineSpec
from moelora_plugin.commands.bench.presets import Model
from moelora_plugin.commands.bench.results import EngineFacts, LoadRow
from moelora_plugin.commands.bench.weights import checkpoint, shared_weights
from moelora_plugin.commands.bench.worker import Worker, WorkerStoppedError, engine_variables
from moelora_plugin.settings import EXPERT_BITS

_TIMED_LOADS = 3
_DRIVERS = {
    "vllm": "moelora_patches.vllm.drivers.bench.engine",
    "sglang": "moelora_patches.sglang.drivers.bench_engine",
}


class Servers:
    """An engine that stops is dropped from `running`, and the others go on."""

    def __init__(self, scratch: Path) -> None:
        self.running: dict[EngineSpec, Worker] = {}
        self.shared: Model | None = None
        self.facts: dict[EngineSpec, EngineFacts] = {}
        self.loads: dict[EngineSpec, list[LoadRow]] = {}
        self._waiting: dict[EngineSpec, Worker] = {}
        self._processes: dict[EngineSpec, int] = {}  # that hold the models
        self._holder: Worker | None = None
        self._files: dict[Adapter, checkpoint.AdapterFile] = {}
        self._paths = (scratch / str(number) for number in itertools.count())

    def spawn(self, spec: EngineSpec) -> None:
        """Imports the host, which takes long but needs no GPU memory."""
        if spec in self._waiting:
            return
        variables = engine_variables(spec.kind, next(self._paths), spec.pool_bytes)
        variables[EXPERT_BITS] = str(spec.expert_bits)
        if spec.tuned_folder:
            variables["VLLM_TUNED_CONFIG_FOLDER"] = str(spec.tuned_folder)
        self._waiting[spec] = Worker(
            _DRIVERS[spec.host], next(self._paths), variables, has_group=True
        )

    def share(self, model: Model) -> None:
        self._holder = shared_weights.start_holder(next(self._paths))
        if shared_weights.can_share(self._holder):
            self.shared = model
        else:
            print("CUDA IPC is refused here, so each engine gets its own weights.", file=sys.stderr)
            self._holder.stop()

    @contextlib.contextmanager
    def watching(self, spec: EngineSpec) -> Iterator[None]:
        try:
            yield
        except WorkerStoppedError as log:
            print(f"A {spec.kind} engine stopped. The end of its log:\n{log}", file=sys.stderr)
            self.running.pop(spec).stop()

    def bring_up(self, specs: list[EngineSpec], timed: list[EngineSpec]) -> None:
        """Leaves only `specs` running, loaded and warm. The loads of `timed` run alone."""
        for spec in [spec for spec in self.running if spec not in specs]:
            self.running.pop(spec).stop()
        if self._holder and not any(spec.model == self.shared for spec in specs):
            self._holder.stop()
        new = [spec for spec in specs if spec not in self.running]
        for spec in new:
            self._ask_to_start(spec)
        for spec in new:
            for adapter in spec.adapters:
                self._file(adapter)  # while the engines start
        for spec in self._alive(new):
            with self.watching(spec):
                self._processes[spec] = self.running[spec].answer()
        for spec in self._alive(new):
            if spec in timed and spec.adapter and spec not in self.loads:
                with self.watching(spec):
                    self.loads[spec] = self._time_loads(spec, spec.adapter)
        for spec in self._alive(new):
            self.running[spec].ask("get_ready", [self._file(one).folder for one in spec.adapters])
        for spec in self._alive(new):
            with self.watching(spec):
                self.facts[spec] = self.running[spec].answer()

    def close(self) -> None:
        for worker in (*self.running.values(), *self._waiting.values(), self._holder):
            if worker:
                worker.stop()

    def _alive(self, specs: list[EngineSpec]) -> list[EngineSpec]:
        return [spec for spec in specs if spec in self.running]

    def _ask_to_start(self, spec: EngineSpec) -> None:
        self.spawn(spec)
        self.running[spec] = self._waiting.pop(spec)
        checkpoint.write_model(folder := next(self._paths), spec.model)
        with self.watching(spec):
            handles = None
            if self._holder and spec.model == self.shared:
                handles = self._holder.call("handles", spec.model)
            self.running[spec].ask("start", spec, folder, handles)

    def _file(self, adapter: Adapter) -> checkpoint.AdapterFile:
        if adapter not in self._files:
            model = adapter.model
            self._files[adapter] = checkpoint.write_adapter(
                *(next(self._paths), model.preset, model.layers, adapter.rank),
                attention=model.attention_sizes if adapter.on_attention else None,
                layout="fused" if model.trunk.family == "gpt_oss" else "per-expert",
            )
        return self._files[adapter]

    def _time_loads(self, spec: EngineSpec, adapter: Adapter) -> list[LoadRow]:
        """The first has about a tenth of the tensors, to show how the time to load grows."""
        shallow = replace(adapter.model, layers=max(1, round(adapter.model.layers / 10)))
        engine, rows = self.running[spec], []
        for file in (self._file(replace(adapter, model=shallow)), self._file(adapter)):
            seconds, peak, process = [], 0, self._processes[spec]
            engine.call("unload")
            for _ in range(_TIMED_LOADS):
                before = process_memory.own_bytes(process)
                engine.ask("load", file.folder)
                peak = max(peak, process_memory.peak_bytes(process, engine.pipe.poll) - before)
                seconds.append(engine.answer())
            median = round(statistics.median(seconds), 3)
            rows.append(LoadRow(spec.kind, file.tensors, file.size, median, peak))
        return rows
