"""Importing this makes vLLM's streams, events and pinning of memory do nothing."""

from moelora_patches.vllm.release import since

# Before 0.23 the CPU model runner sees to streams and events.
if since("0.23"):
    import vllm.v1.worker.cpu.shm  # noqa: F401
    from vllm.v1.worker.cpu import buffer_utils

    # Its buffers are plain tensors, but some releases allow them only on vLLM's own CPU platform.
    buffer_utils.is_uva_available = lambda: True

if since("0.21") and not since("0.24"):
    from vllm.utils import torch_utils

    # These releases pin by default without asking the platform, and callers hold the function.
    torch_utils.async_tensor_h2d.__defaults__ = (False,)
