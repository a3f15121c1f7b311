"""Checks of the environment variables."""

import os

from moelora_plugin import settings
from moelora_plugin.errors import SetupError
from moelora_plugin.tools.doctor.finding import Finding

_READERS = (
    settings.is_selected,
    settings.cpu_mode,
    settings.pool_bytes,
    settings.host_bytes,
    settings.allows_unsupported,
)


def check_settings() -> list[Finding]:
    faults = []
    for read in _READERS:
        try:
            read()
        except SetupError as error:
            faults.append(Finding("settings", "fault", str(error)))
    if faults:
        return faults
    if not settings.is_selected():
        message = "moelora is not selected, so vLLM's own LoRA would serve. Set MOELORA=1."
        return [Finding("settings", "warning", message)]
    ours = [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith("MOELORA")]
    return [Finding("settings", "ok", " ".join(ours) or "selected by VLLM_PLUGINS")]


def _is_needed() -> bool:
    try:
        return settings.is_selected() or settings.cpu_mode() is not settings.CpuMode.OFF
    except SetupError:  # mistyped, but meant to be used
        return True


def check_plugin_list() -> Finding:
    value = os.environ.get("VLLM_PLUGINS")
    if value is None:
        return Finding("VLLM_PLUGINS", "ok", "unset, so vLLM loads every plugin")
    if "moelora" in value.split(","):  # as vLLM splits it: a space is part of the name
        return Finding("VLLM_PLUGINS", "ok", "names moelora")
    return Finding(
        "VLLM_PLUGINS",
        "fault" if _is_needed() else "warning",
        f"{value!r} keeps vLLM from loading moelora. Add moelora after a comma, with no space, "
        "or unset it.",
    )
