"""Checks of the installed host, and of whether the patches attach to it."""

import os
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from moelora_plugin import compat
from moelora_plugin.commands.doctor.finding import Finding
from moelora_plugin.errors import SetupError
from moelora_plugin.settings import HOSTS

_GROUPS = {
    "vllm": ("vllm.general_plugins", "vllm.platform_plugins"),
    "sglang": ("sglang.srt.plugins",),
}
_PROBE = "moelora_plugin.commands.doctor.probe"
_TIMEOUT_SECONDS = 600


def check_entry_points(host: str) -> Finding:
    if missing := [
        one for one in _GROUPS[host] if "moelora" not in metadata.entry_points(group=one).names
    ]:
        message = f"moelora is not in {' or '.join(missing)}. In its checkout, run: pip install ."
        return Finding("plugin", "fault", message)
    return Finding(
        "plugin", "ok", f"moelora {metadata.version('moelora')}, where {HOSTS[host]} looks"
    )


def check_version(host: str) -> list[Finding]:
    try:
        version = compat.installed_version(host)
        module = compat.patch_module_for(host, version)
    except SetupError as error:
        return [Finding("host", "fault", str(error))]
    caution = compat.caution(host, version)
    return [
        Finding(
            "host", "warning" if caution else "ok", caution or f"{HOSTS[host]} {version}, tested"
        ),
        Finding("patch module", "ok", module),
    ]


def check_targets(has_gpu: bool, host: str = "vllm") -> Finding:
    """Patches the host in another process, where its logs and crashes cannot spoil the report."""
    variables = {k: v for k, v in os.environ.items() if k not in ("MOELORA", "VLLM_PLUGINS")}
    variables["MOELORA_CPU"] = "0" if has_gpu else "1"
    with tempfile.TemporaryDirectory(prefix="moelora-doctor-") as folder:
        answer = Path(folder, "answer")
        try:
            done = subprocess.run(
                # -P: a folder named vllm in the current one is not the host.
                [sys.executable, "-P", "-m", _PROBE, host, answer],
                env=variables,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            message = f"Importing {HOSTS[host]} hangs. Check the GPU's driver with nvidia-smi."
            return Finding("seams", "fault", message)
        if answer.exists():
            fault = answer.read_text("utf-8")
            return Finding("seams", "fault" if fault else "ok", fault or "all found and patched")
    last_line = done.stderr.strip().rpartition("\n")[2][:200] or f"status {done.returncode}"
    return Finding("seams", "fault", f"{HOSTS[host]} fails to import ({last_line}). Reinstall it.")
