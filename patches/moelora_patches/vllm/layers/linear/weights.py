"""Which linear layers hold weights that our own GEMM can read, in place of the host's."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers import linear

from moelora_kernels.linear.layer import SCALE_BLOCK, LinearWeights

_PLAIN_FORWARDS = {
    one.forward
    for one in (linear.ColumnParallelLinear, linear.RowParallelLinear, linear.ReplicatedLinear)
}
_PLAIN_METHODS = ("UnquantizedLinearMethod", "_GateLinearMethod")
# These keep the checkpoint's layout. DeepGEMM's may too, but ours has not been timed against it.
_BLOCK_FP8_KERNELS = ("CutlassFp8BlockLinearKernel", "TritonFp8BlockLinearKernel")


def _only_multiplies(layer: Any) -> bool:
    if type(layer).__name__ == "GateLinear":  # given a dtype, it picks a kernel of its own
        return layer.out_dtype is None
    return type(layer).forward in _PLAIN_FORWARDS


def _is_block_fp8(layer: Any) -> bool:
    kernel = getattr(layer.quant_method, "fp8_linear", None)
    scales = getattr(layer, "weight_scale_inv", None)
    if type(kernel).__name__ not in _BLOCK_FP8_KERNELS or scales is None:
        return False
    blocks = tuple(size / SCALE_BLOCK for size in layer.weight.shape)
    dtypes = layer.weight.dtype, scales.dtype
    return dtypes == (torch.float8_e4m3fn, torch.float32) and tuple(scales.shape) == blocks


def weights_reader(layer: Any) -> Callable[[], LinearWeights] | None:
    """It reads the layer at each call, since the host may replace a parameter."""
    if not _only_multiplies(layer):
        return None
    if type(layer.quant_method).__name__ in _PLAIN_METHODS:
        is_plain = layer.weight.dtype == layer.params_dtype and layer.weight.is_contiguous()
        return (lambda: LinearWeights(layer.weight)) if is_plain else None
    if _is_block_fp8(layer) and layer.weight.stride(1) == 1:
        return lambda: LinearWeights(layer.weight, layer.weight_scale_inv)
    return None
