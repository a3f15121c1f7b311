"""Compile kernels for an H100 with no GPU, by giving Triton a driver that launches nothing."""

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


class _Driver:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def record_compilations():
    """Returns a dict that fills with each distinct kernel that a launch needs."""
    compiled, run = {}, JITFunction.run

    def compile_only(function, *args, grid, warmup, **kwargs):
        kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(_Driver())
    JITFunction.run = compile_only
    return compiled
