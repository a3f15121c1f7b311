"""vLLM's MoE kernel on random weights, under whichever settings the tuner wants to try."""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from triton import TritonError
from vllm.model_executor.layers.fused_moe import override_config
from vllm.model_executor.layers.fused_moe.fused_moe import (
    get_config_file_name,
    try_get_optimal_moe_config,
)

from moelora_kernels.kernel_set import TRITON
from moelora_kernels.launch.precompile import precompile
from moelora_kernels.moe.layer import LoraLayer
from moelora_patches.vllm.drivers.bare_layer import BareLayer
from moelora_patches.vllm.drivers.host_weights import as_fp8
from moelora_patches.vllm.layers.stages import ExpertContext
from moelora_plugin import atomic
from moelora_plugin.commands.bench import timing
from moelora_plugin.commands.bench.weights import workload
from moelora_plugin.commands.tune.search import Trial, UnusableError
from moelora_plugin.commands.tune.trial_layer import Adapters, TrialLayer
from moelora_plugin.entry import apply_patches
from moelora_plugin.pool.token_slots import TokenSlots
from moelora_plugin.tuning.query import PlanQuery
from moelora_plugin.tuning.space import HostTile

_HOST_KEYS = {
    "rows": "BLOCK_SIZE_M",
    "columns": "BLOCK_SIZE_N",
    "depth": "BLOCK_SIZE_K",
    "group": "GROUP_SIZE_M",
    "warps": "num_warps",
    "stages": "num_stages",
}
# The host takes a file's nearest size, so a file must cover those that it ships configs for.
_HOST_SIZES = (*(2**n for n in range(15)), 24, 48, 96, 1536, 3072)
_REPEATS = 7


def _host_config(tile: HostTile) -> dict[str, int]:
    return {_HOST_KEYS[name]: value for name, value in asdict(tile).items()} | {"SPLIT_K": 1}


class Rig:
    def __init__(self, query: PlanQuery, device: torch.device) -> None:
        apply_patches("vllm")
        self._shape, self._trial = query.shape, TrialLayer(query, device)
        activation = query.shape.activation
        name = "swigluoai" if activation.interleaved else "silu"
        name = name if activation.gated else "relu2_no_mul"
        base, quantised = self._trial.base, None
        if query.shape.is_fp8:
            scheme: Literal["block", "tensor"] = (
                "tensor" if query.shape.weights == "fp8" else "block"
            )
            quantised, self._trial.base = as_fp8(base, scheme)
        self._layer = BareLayer(base, query.shape.top_k, name, quantised=quantised)
        self._slots = TokenSlots(query.tokens, device)
        config = self._layer.weights.config
        self._dtype_name, self._block = config.config_name(query.shape.dtype), config.block_shape

    def _own_config(self, tokens: int) -> dict[str, int]:
        base = self._trial.base
        sizes = base.gate_up.shape, base.down.shape
        return try_get_optimal_moe_config(
            *sizes, self._shape.top_k, self._dtype_name, tokens, block_shape=self._block
        )

    def host_tile(self, tokens: int) -> HostTile:
        config = {"num_warps": 4, "num_stages": 3, **self._own_config(tokens)}  # Triton's defaults
        return HostTile(**{name: config[key] for name, key in _HOST_KEYS.items()})

    @contextlib.contextmanager
    def _under(self, trial: Trial, tokens: int, layer: LoraLayer) -> Iterator[None]:
        tile, plan = trial
        context = ExpertContext(layer, self._slots, {tokens: plan}, TRITON) if plan else None
        self._layer.experts._lora_context = context
        failure = None
        with override_config(_host_config(tile)):  # which does not restore after an exception
            try:
                yield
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
            with self._under(trial, tokens, adapters.layer):
                self._layer(*batch)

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
            calls = [partial(self._layer, *batch) for batch in batches]
            with self._under(trial, tokens, adapters.layer):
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
        with self._under(trial, tokens, adapters.layer):
            out = self._layer(x, routing)
        if trial[1] is None:
            routing = replace(routing, slots=torch.full_like(routing.slots, -1))
        return self._trial.is_close(out, x, routing)

    def write_host_tiles(self, folder: Path, tiles: Mapping[int, HostTile]) -> None:
        """Where VLLM_TUNED_CONFIG_FOLDER finds them. Other sizes keep what they had."""
        shape = self._shape
        path = folder / get_config_file_name(
            shape.experts, shape.width, self._dtype_name, self._block
        )
        configs = {tokens: self._own_config(tokens) for tokens in _HOST_SIZES}
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            configs |= {
                int(tokens): _host_config(HostTile(*(int(old[key]) for key in _HOST_KEYS.values())))
                for tokens, old in json.loads(path.read_bytes()).items()
            }
        configs |= {tokens: _host_config(tile) for tokens, tile in tiles.items()}
        atomic.write_text(path, json.dumps(dict(sorted(configs.items())), indent=1) + "\n")
