"""Checks of the GPU."""

from importlib import metadata

from moelora_plugin import settings
from moelora_plugin.commands.doctor.finding import Finding
from moelora_plugin.errors import SetupError


def card_name() -> str | None:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def _wants_the_cpu() -> bool:
    try:
        return settings.cpu_mode() is not settings.CpuMode.OFF
    except SetupError:  # the settings' own check reports it
        return False


def check(card: str | None, host: str = "vllm") -> Finding:
    import torch

    try:
        stack = f"torch {torch.__version__}, Triton {metadata.version('triton')}"
    except metadata.PackageNotFoundError:
        return Finding("GPU", "fault", "Triton is not installed. Reinstall vLLM, which pins it.")
    if host == "sglang" and card is None:  # MOELORA_CPU is for vLLM
        return Finding("GPU", "fault", "torch finds no GPU. Check the driver with nvidia-smi.")
    if host == "vllm" and _wants_the_cpu():
        if card:
            return Finding("GPU", "warning", f"The {card} stays unused. Unset MOELORA_CPU.")
        return Finding("GPU", "ok", f"none needed under MOELORA_CPU; {stack}")
    if card is None:
        repair = "Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES"
        if torch.version.cuda is None:
            repair = "Install the CUDA build of torch that vLLM pins"
        message = f"torch {torch.__version__} finds no GPU. {repair}, or set MOELORA_CPU=1."
        return Finding("GPU", "fault", message)
    if torch.version.cuda is None:
        message = f"moelora is tested only on NVIDIA GPUs. Run `moelora verify` on the {card}."
        return Finding("GPU", "warning", message)
    return Finding("GPU", "ok", f"{torch.cuda.device_count()} x {card}; {stack}")
