"""Importing this makes CUDA's streams and events do nothing, where vLLM has the code for it."""

from moelora_patches.vllm.release import since

# In earlier releases the CPU model runner sees to it.
if since("0.23"):
    import vllm.v1.worker.cpu.shm  # noqa: F401
