"""What offline engines and servers share: modes, environment, options and process groups."""

import contextlib
import os
import re
import signal
import subprocess
import sys

from toy_models import MAX_LENGTH

from moelora_plugin.settings import OPT_IN

TIMEOUT_SECONDS = 300
PREFIX_CACHING = {"enable_prefix_caching": True, "block_size": 16}
# Forked ranks skip their imports, which spares CI. The tests of `load_adapter` spawn theirs.
FORKED_RANKS = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
_MODES = {"torch": "1", "interpret": "interpret", "gpu": "0"}
# In-process tests leave these behind, and each engine must set up its own.
_NOT_INHERITED = (
    "MOELORA",
    "SGLANG_PLUGINS",
    "TRITON_INTERPRET",
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM",
    "VLLM_PLUGINS",
    "VLLM_WORKER_MULTIPROC_METHOD",
)


def engine_options(mode, **overrides):
    options = {
        "dtype": "float16",
        "enable_lora": True,
        "max_loras": 3,
        "max_lora_rank": 16,
        "max_model_len": MAX_LENGTH,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 256,
        "enable_prefix_caching": False,
    }
    if mode == "gpu":
        options |= {
            # FlashAttention builds may lack float16.
            "attention_backend": "TRITON_ATTN",
            "gpu_memory_utilization": 0.03,
            "kv_cache_memory_bytes": 32 * 2**20,
            "compilation_config": {"cudagraph_capture_sizes": [1, 8, 64, 256]},
        }
    return options | overrides


def launch(arguments, mode, log, variables, **popen_options):
    """Starts Python in a process group of its own, with its output in the file `log`."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_NOT_INHERITED) and (name, value) != ("CUDA_VISIBLE_DEVICES", "")
    }
    ours = {
        # `moelora compat` sets it, to try a release outside every range.
        OPT_IN: os.environ.get(OPT_IN, "0"),
        "MOELORA": "1",
        "MOELORA_CPU": _MODES[mode],
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        # Threads only slow tensors this small, above all when test workers share the cores.
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
        # One cache for the test session, beside the folders of its tests.
        "VLLM_CACHE_ROOT": str(log.parent.parent / "vllm-cache"),
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
    }
    with log.open("w") as output:
        return subprocess.Popen(
            [sys.executable, *arguments],
            env=inherited | ours | variables,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **popen_options,
        )


def end(process):
    """Ends a process from `launch`, and all that it started."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(15)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def tail(log):
    return "\n".join(log.read_text(errors="replace").splitlines()[-60:])


def announcements(log):
    """The lines in which the plugin says what it replaced."""
    return re.findall(r"INFO .*\] (moelora.*replaced.*)", log.read_text(errors="replace"))
