"""vLLM's platform entry point, which MOELORA_CPU switches on.

vLLM calls it before it defines a Triton kernel, so this is where the environment is set.
"""

import os

from moelora_plugin import compat
from moelora_plugin.errors import SetupError
from moelora_plugin.settings import CpuMode, cpu_mode

_PLATFORM = "moelora_patches.vllm.cpu.platform.NoGpuPlatform"
# The first release whose Model Runner V2 works in each mode.
_V2_RUNNER_SINCE = {CpuMode.TORCH: "0.34", CpuMode.INTERPRET: "0.24"}


def vllm_platform() -> str | None:
    """The platform class by name, or None to leave the choice to vLLM."""
    try:
        mode = cpu_mode()
    except SetupError:
        # vLLM would swallow the error here. The general entry point reports it.
        return None
    if mode is CpuMode.OFF:
        return None
    # Set and empty: otherwise vLLM disables Triton when it finds no driver.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
    # OpenMP hangs in a forked child once the parent has used it.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if mode is CpuMode.INTERPRET:
        os.environ["TRITON_INTERPRET"] = "1"
    if not compat.is_since(compat.installed_version("vllm"), _V2_RUNNER_SINCE[mode]):
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    return _PLATFORM
