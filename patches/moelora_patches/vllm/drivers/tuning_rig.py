"""vLLM's MoE kernel on random weights, under whichever settings the tuner wants to try."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Literal

import torch
from vllm.model_executor.layers.fused_moe import override_config
from vllm.model_executor.layers.fused_moe.fused_moe import (
    get_config_file_name,
    try_get_optimal_moe_config,
)

from moelora_kernels.kernel_set import TRITON
from moelora_kernels.moe.layer import LoraLayer
from moelora_patches.vllm.drivers.bare_layer import BareLayer
from moelora_patches.vllm.drivers.host_weights import as_fp8
from moelora_patches.vllm.layers.stages import ExpertContext
from moelora_plugin import atomic
from moelora_plugin.commands.tune.rigs import LayerRig, Run
from moelora_plugin.commands.tune.search import Trial
from moelora_plugin.entry import apply_patches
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


def _host_config(tile: HostTile) -> dict[str, int]:
    return {_HOST_KEYS[name]: value for name, value in asdict(tile).items()} | {"SPLIT_K": 1}


class Rig(LayerRig):
    def __init__(self, query: PlanQuery, device: torch.device) -> None:
        apply_patches("vllm")
        super().__init__(query, device)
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
    def _running(self, trial: Trial, tokens: int, layer: LoraLayer) -> Iterator[Run]:
        tile, plan = trial
        assert tile is not None
        context = ExpertContext(layer, self._slots, {tokens: plan}, TRITON) if plan else None
        self._layer.experts._lora_context = context
        with override_config(_host_config(tile)):
            yield self._layer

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
