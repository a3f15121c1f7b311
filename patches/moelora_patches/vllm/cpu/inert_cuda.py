"""Importing this makes vLLM's streams, events and waits for the device do nothing."""

import torch

from moelora_patches.vllm.versions import features

if features.HAS_CPU_BUFFERS:
    import vllm.v1.worker.cpu.shm  # noqa: F401
    from vllm.v1.worker.cpu import buffer_utils

    # Its buffers are plain tensors, but some releases allow them only on vLLM's own CPU platform.
    buffer_utils.is_uva_available = lambda: True
else:
    # The CPU model runner sees to streams and events, but in 0.20 it waits when it shuts down.
    vars(torch.accelerator).update(synchronize=lambda *_: None, empty_cache=lambda: None)
