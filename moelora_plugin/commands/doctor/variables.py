"""Checks of the environment variables."""

import os

from moelora_plugin import settings
from moelora_plugin.commands.doctor.finding import Finding
from moelora_plugin.errors import SetupError

_READERS = (
    settings.is_selected,
    settings.cpu_mode,
    settings.pool_bytes,
    settings.cpu_bytes,
    settings.read_timeout,
    settings.has_int8_experts,
    settings.allows_unsupported,
    lambda: settings.serves_norms(default=False),
    lambda: settings.serves_expert_dora(default=False),
)


def check_settings(host: str = "vllm") -> list[Finding]:
    faults = []
    for read in _READERS:
        try:
            read()
        except SetupError as error:
            faults.append(Finding("settings", "fault", str(error)))
    if faults:
        return faults
    if not settings.is_selected(host):
        title = settings.HOSTS[host]
        message = f"moelora is not selected, so {title}'s own LoRA would serve. Set MOELORA=1."
        return [Finding("settings", "warning", message)]
    ours = [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith("MOELORA")]
    return [Finding("settings", "ok", " ".join(ours) or f"selected by {host.upper()}_PLUGINS")]


def _is_needed() -> bool:
    try:
        return settings.is_selected() or settings.cpu_mode() is not settings.CpuMode.OFF
    except SetupError:  # mistyped, but meant to be used
        return True


def check_plugin_list(host: str = "vllm") -> Finding:
    name, title = f"{host.upper()}_PLUGINS", settings.HOSTS[host]
    value = os.environ.get(name)
    if value is None or (host == "sglang" and not value):
        return Finding(name, "ok", f"unset, so {title} loads every plugin")
    if "moelora" in settings.listed_plugins(host):
        return Finding(name, "ok", "names moelora")
    return Finding(
        name,
        "fault" if _is_needed() else "warning",
        f"{value!r} keeps {title} from loading moelora. Add moelora after a comma, with no space, "
        "or unset it.",
    )
