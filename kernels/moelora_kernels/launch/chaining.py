"""Programmatic dependent launch: a kernel starts while the one before it still runs.

A chained kernel calls `await_previous` before it touches what that kernel reads or writes. Only
then may the next one start, so no kernel ever runs beside any but its neighbour.
"""

import functools

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@functools.cache
def chain_arguments() -> dict[str, bool]:
    """For every launch of a chained kernel. It takes NVIDIA's Hopper or later."""
    if not triton.knobs.runtime.interpret:
        target = triton.runtime.driver.active.get_current_target()
        if target.backend == "cuda" and target.arch >= 90:
            return {"CHAINED": True, "launch_pdl": True}
    return {"CHAINED": False}


@triton.jit
def await_previous(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
