"""Times and checks the settings that the tuner wants to try, on one layer of random weights."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from triton import TritonError

from moelora_kernels.kernel_set import TRITON
from moelora_kernels.launch.precompile import precompile
from moelora_kernels.moe.layer import Fp8Scales, LoraLayer, Routing
from moelora_plugin.commands.bench import timing
from moelora_plugin.commands.bench.weights import workload
from moelora_plugin.commands.bench.weights.number_formats import round_to_fp8
from moelora_plugin.commands.tune.search import Trial, UnusableError
from moelora_plugin.commands.tune.trial_layer import Adapters, TrialLayer
from moelora_plugin.pool.token_slots import TokenSlots
from moelora_plugin.pool.whole_layer import run_whole_layer
from moelora_plugin.tuning.query import PlanQuery

Run = Callable[[torch.Tensor, Routing], torch.Tensor]
_REPEATS = 7
_FP8_BLOCK = 128, 128


class LayerRig(ABC):
    def __init__(self, query: PlanQuery, device: torch.device) -> None:
        self._shape, self._trial = query.shape, TrialLayer(query, device)
        self._slots = TokenSlots(query.tokens, device)

    @abstractmethod
    def _running(
        self, trial: Trial, tokens: int, layer: LoraLayer
    ) -> contextlib.AbstractContextManager[Run]:
        """Within it, the layer runs with these settings."""

    @contextlib.contextmanager
    def _under(self, trial: Trial, tokens: int, layer: LoraLayer) -> Iterator[Run]:
        failure = None
        with self._running(trial, tokens, layer) as run:  # a host may not restore after an error
            try:
                yield run
            except Exception as error:
                failure = error
        if failure:
            if isinstance(failure, TritonError) or "PassManager" in str(failure):
                raise UnusableError(str(failure)) from failure
            raise failure

    def _assign(self, adapters: Adapters, token_adapters: list[int]) -> torch.Tensor:
        self._slots.update(token_adapters, adapters.ids)
        return self._slots.slots

    def prepare(self, tokens: int, trials: Sequence[Trial]) -> None:
        def call(trial: Trial) -> None:
            with self._under(trial, tokens, adapters.layer) as run:
                run(*batch)

        if trials:
            adapters = self._trial.timed
            slots = self._assign(adapters, [1] * tokens)
            batch = workload.random_batch(self._shape, tokens, slots, "uniform")
            precompile(partial(call, trial) for trial in trials)

    def microseconds(self, tokens: int, trials: Sequence[Trial]) -> list[float]:
        # The memory of earlier graphs stays reserved, and a capture cannot free it.
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > 2**30:
            torch.cuda.empty_cache()
        adapters = self._trial.timed
        slots = self._assign(adapters, workload.token_adapters(tokens, len(adapters.ids)))
        batches = self._trial.timed_batches(tokens, slots)
        runs, times = {}, []
        for index, trial in enumerate(trials):
            with self._under(trial, tokens, adapters.layer) as run:
                calls = [partial(run, *batch) for batch in batches]
                if slots.is_cuda:
                    runs[str(index)] = timing.capture(calls).replay
                else:  # the interpreter, where times only exercise the search
                    start = time.perf_counter()
                    calls[0]()
                    times.append(1e6 * (time.perf_counter() - start))
        if runs:
            times = [t / len(batches) for t in timing.median_microseconds(runs, _REPEATS).values()]
        return times

    def is_right(self, tokens: int, trial: Trial) -> bool:
        adapters = self._trial.checked
        mixed = [(token + 1) % (len(adapters.ids) + 1) for token in range(tokens)]  # 0 is base
        x, routing = workload.random_batch(
            self._shape, tokens, self._assign(adapters, mixed), "zipf"
        )
        with self._under(trial, tokens, adapters.layer) as run:
            out = run(x, routing)
        if trial[1] is None:
            routing = replace(routing, slots=torch.full_like(routing.slots, -1))
        return self._trial.is_close(out, x, routing)


class OwnGemmsRig(LayerRig):
    """For SGLang, where moelora multiplies the base weights too, so no code of the host runs."""

    def __init__(self, query: PlanQuery, device: torch.device) -> None:
        super().__init__(query, device)
        self._base = base = self._trial.base
        if query.shape.is_fp8:
            block = _FP8_BLOCK if query.shape.weights == "fp8_block" else None
            gate_up, down = (
                round_to_fp8(one, block or (one.shape[1], one.shape[2]))
                for one in (base.gate_up, base.down)
            )
            scales = Fp8Scales.of(gate_up.scales, down.scales, block, query.shape.experts)
            self._base = replace(base, gate_up=gate_up.values, down=down.values, scales=scales)
            self._trial.base = replace(base, gate_up=gate_up.exact, down=down.exact)

    def host_tile(self, tokens: int) -> None:
        return None

    @contextlib.contextmanager
    def _running(self, trial: Trial, tokens: int, layer: LoraLayer) -> Iterator[Run]:
        _, plan = trial
        assert plan is not None
        yield lambda x, routing: run_whole_layer(TRITON, plan, layer, self._base, routing, x)
