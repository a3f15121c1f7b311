"""Programmatic dependent launch: a kernel starts while the one before it still runs.

A chained kernel calls `await_previous` before it touches what that kernel reads or writes. Only
then may the next one start, so no kernel ever runs beside any but its neighbour.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def chain_arguments(chained: bool, operand: torch.Tensor) -> dict[str, bool]:
    if chained and (operand.is_cuda or not triton.knobs.runtime.interpret):
        return {"CHAINED": True, "launch_pdl": True}
    return {"CHAINED": False}


@triton.jit
def await_previous(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
