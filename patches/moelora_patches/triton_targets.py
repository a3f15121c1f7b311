"""What the kernels' direct launches use of Triton, on any host. Importing this changes nothing."""

from moelora_patches.patching import PatchTarget

TARGETS = (
    PatchTarget("triton.compiler:CompiledKernel.run"),
    PatchTarget(
        "triton.backends.nvidia.driver:CudaLauncher.__call__",
        ("gridX", "gridY", "gridZ", "stream", "function"),
    ),
    PatchTarget("triton.compiler:CompiledKernel.function", is_source_only=True),
    PatchTarget("triton.compiler:CompiledKernel.packed_metadata", is_source_only=True),
    PatchTarget("triton.runtime.driver:DriverConfig.active"),
)
