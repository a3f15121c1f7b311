"""Runs one batch in an engine process of its own, whose logs show only if it fails."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from moelora_plugin.errors import SetupError
from moelora_plugin.settings import HOSTS, CpuMode, cpu_mode
from moelora_plugin.terminal import printable

_DRIVERS = {
    "vllm": "moelora_patches.vllm.drivers.batch_driver",
    "sglang": "moelora_patches.sglang.drivers.scoring_driver",
}
_VLLM_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    # With the engine in the driver's process, all requests enter the same first step.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # FlashInfer's sampler compiles on first use, and needs the CUDA toolkit for it.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
_LOG_LINES_SHOWN = 60


def choose_device() -> tuple[CpuMode, str]:
    """The mode to serve in, and its description. A MOELORA_CPU that the user set stands."""
    mode = cpu_mode()
    if mode is CpuMode.INTERPRET:
        return mode, "the CPU, in Triton's interpreter"
    if mode is CpuMode.OFF and torch.cuda.is_available():
        return mode, torch.cuda.get_device_name()
    return CpuMode.TORCH, "the CPU, in plain torch"


def free_port() -> int:
    """SGLang's own search for one listens on every address."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def sglang_variables(mode: CpuMode, folder: Path) -> dict[str, str]:
    variables = {
        "SGLANG_USE_CPU_ENGINE": str(int(mode is not CpuMode.OFF)),
        # With these four, nothing listens beyond loopback.
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder / 'store'}",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    if mode is not CpuMode.OFF:
        variables |= {
            "CUDA_VISIBLE_DEVICES": "",
            "TORCHDYNAMO_DISABLE": "1",  # compiling its small ops takes longer than the batch
            "TRITON_INTERPRET": str(int(mode is CpuMode.INTERPRET)),
        }
    return variables


def serve(host: str, job: dict[str, Any], mode: CpuMode, **variables: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="moelora-engine-") as folder:
        variables |= _VLLM_VARIABLES if host == "vllm" else sglang_variables(mode, Path(folder))
        job_file, result_file = Path(folder, "job.json"), Path(folder, "result.json")
        job_file.write_text(json.dumps(job))
        engine = subprocess.run(
            [sys.executable, "-m", _DRIVERS[host], job_file, result_file],
            env=os.environ | variables | {"MOELORA": "1", "MOELORA_CPU": mode.value},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if result_file.exists():
            return json.loads(result_file.read_text())
    log = map(printable, engine.stdout.splitlines()[-_LOG_LINES_SHOWN:])
    print("", *log, sep="\n", file=sys.stderr)
    advice = " To leave the GPU out, set MOELORA_CPU=1." if mode is CpuMode.OFF else ""
    raise SetupError(
        f"{HOSTS[host]} stopped with status {engine.returncode}; its log above has the cause."
        f"{advice}"
    )
