"""SGLang imports its compiled kernels even where it calls none."""

from moelora_patches.sglang.drivers.absent_kernels import __getattr__  # noqa: F401
