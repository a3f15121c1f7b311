"""Prepares a process for MOELORA_CPU=1, where no Triton kernel runs."""

import sys
from typing import Any, NoReturn

from triton.runtime.jit import JITFunction
from vllm.model_executor.layers.fused_moe import TritonExperts

from moelora_patches.vllm.cpu.ops.expert_gemm import expert_gemm
from moelora_plugin.errors import SetupError


def install() -> None:
    # The experts' own methods stay, so that moelora decorates the same code as on a GPU.
    vars(sys.modules[TritonExperts.__module__])["invoke_fused_moe_triton_kernel"] = expert_gemm
    JITFunction.run = _refuse_launch


def _refuse_launch(kernel: JITFunction, *args: Any, **kwargs: Any) -> NoReturn:
    raise SetupError(
        f"MOELORA_CPU=1 has no torch stand-in for the Triton kernel {kernel.__name__}: "
        "set MOELORA_CPU=interpret with --dtype float16, or use a GPU."
    )
