"""SGLang's own GEMMs, for the experts' weights that ours cannot read. LoRA goes between them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import triton.language as tl
from sglang.kernels.ops.moe import moe_wna16_marlin
from sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe import get_scalar_type
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.quantization import marlin_utils, mxfp4_marlin_moe

from moelora_kernels.moe.layer import LayerShape, Routing
from moelora_kernels.moe.paths import StagedPass

# Takes the inputs, the buffer for the outputs, and whether it is the down projection.
_Gemm = Callable[[torch.Tensor, torch.Tensor, bool], None]
_SCHEME = "use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"
_MARLIN_TILE = 16


class HostGemms(ABC):
    """The weights are asked for in each step, since an update may replace them."""

    sizes: tuple[int, int, int]  # experts, hidden and width, with the host's padding
    rounds_inputs = False  # to 8 bits

    @abstractmethod
    def _prepare(self, shape: LayerShape, routing: Routing, x: torch.Tensor) -> _Gemm: ...

    def run(self, stages: StagedPass) -> torch.Tensor:
        shape, routing, x = stages.layer.shape, stages.routing, stages.x
        multiply, out = self._prepare(shape, routing, x), torch.empty_like(x)
        gate_up, hidden, rows = (
            x.new_empty((routing.pairs, columns))
            for columns in (shape.activation.inputs * shape.width, shape.width, shape.hidden)
        )
        multiply(x, gate_up, False)
        stages.activate(gate_up, hidden)
        multiply(hidden, rows, True)
        stages.total(rows, out)
        return out


class Triton(HostGemms):
    def __init__(self, layer: Any) -> None:
        self._held = partial(layer.quant_method.get_triton_quant_info, layer)
        held = self._held()
        experts, outputs, _ = held.w13_weight.shape
        width = outputs // 2 if layer.moe_runner_config.is_gated else outputs
        self.sizes = experts, held.w2_weight.shape[1], width
        self.rounds_inputs = held.use_fp8_w8a8 or held.use_int8_w8a8

    def _prepare(self, shape: LayerShape, routing: Routing, x: torch.Tensor) -> _Gemm:
        held = self._held()
        scheme = {name: getattr(held, name) for name in _SCHEME}
        finer = getattr(held, "w2_block_shape", None)
        tiles, down_tiles, _, _, *order = fused_moe._prepare_fused_moe_run(
            *(x, held.w13_weight, held.w2_weight, routing.experts),
            block_shape=held.block_shape,
            **scheme | ({"w2_block_shape": finer} if finer else {}),
        )

        def multiply(inputs: torch.Tensor, out: torch.Tensor, is_down: bool) -> None:
            def own(name: str) -> Any:
                return getattr(held, name.format(2 if is_down else 13))

            fused_moe.invoke_fused_moe_kernel(
                *(inputs, own("w{}_weight"), own("b{}"), out),
                *(own("a{}_scale"), own("w{}_scale"), own("w{}_zp")),
                *(routing.weights, routing.experts, *order),
                mul_routed_weight=is_down and not shape.weight_on_input,
                top_k=1 if is_down else shape.top_k,
                config=(is_down and down_tiles) or tiles,
                compute_type=tl.bfloat16 if x.dtype == torch.bfloat16 else tl.float16,
                block_shape=(is_down and finer) or held.block_shape,
                **scheme,
            )

        return multiply


def _marlin_weights(layer: Any) -> Callable[[], Any]:
    if hasattr(layer.quant_method, "get_marlin_quant_info"):
        return partial(layer.quant_method.get_marlin_quant_info, layer)
    if getattr(layer, "scheme", None) is None:
        return partial(mxfp4_marlin_moe.build_marlin_moe_quant_info, layer)
    # AWQ and GPTQ name theirs only as they call their runner.
    kernel = copy.copy(layer.scheme.kernel)
    kernel.runner = SimpleNamespace(run=lambda _, held: held)
    return partial(kernel.apply, layer, None)


class Marlin(HostGemms):
    def __init__(self, layer: Any) -> None:
        self._held = _marlin_weights(layer)
        gate_up, down = self._held().w13_qweight, self._held().w2_qweight
        self.sizes = len(down), gate_up.shape[1] * _MARLIN_TILE, down.shape[1] * _MARLIN_TILE

    def _prepare(self, shape: LayerShape, routing: Routing, x: torch.Tensor) -> _Gemm:
        held, usual = self._held(), routing.pairs / shape.experts
        block = next((rows for rows in (8, 16, 32, 48) if usual < 0.9 * rows), 64)
        # The pairs of other ranks' experts come first, and the GEMM is told how many to pass over.
        order = fused_moe.moe_align_block_size(
            routing.experts, block, shape.experts, return_inactive_prefix_count=True
        )
        locks = marlin_utils.marlin_make_workspace(x.device, max_blocks_per_sm=4)

        def multiply(inputs: torch.Tensor, out: torch.Tensor, is_down: bool) -> None:
            def own(name: str) -> Any:
                return getattr(held, f"w{2 if is_down else 13}_{name}")

            scales, zeros = (own("scales"), own("global_scale")), own("qzeros")
            moe_wna16_marlin.moe_wna16_marlin_gemm(
                *(inputs, out, own("qweight"), own("bias"), *scales, zeros),
                *(own("g_idx"), own("g_idx_sort_indices"), locks, *order, routing.weights),
                moe_block_size=block,
                top_k=1 if is_down else shape.top_k,
                mul_topk_weights=is_down and not shape.weight_on_input,
                is_ep=False,
                b_q_type=get_scalar_type(held.weight_bits, zeros is not None, *scales),
                size_m=len(inputs),
                size_n=out.shape[1],
                size_k=inputs.shape[1],
                is_k_full=held.is_k_full,
                use_fp32_reduce=True,  # and no atomic adds, so the same batch gives the same bits
                expert_ids_are_sorted=True,
                zero_inactive_output=is_down,  # as the host asks, or it would build another kernel
                has_inactive_prefix_count=True,
            )

        return multiply
