"""The environment variables. Every engine process imports this, so it stays light."""

import math
import os
from enum import Enum
from pathlib import Path

from moelora_plugin.errors import SetupError

HOSTS = {"vllm": "vLLM", "sglang": "SGLang"}  # by distribution
OPT_IN = "MOELORA_ALLOW_UNSUPPORTED"
NORMS = "MOELORA_NORMS"
EXPERT_DORA = "MOELORA_EXPERT_DORA"
EXPERT_BITS = "MOELORA_EXPERT_BITS"
_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")


class CpuMode(Enum):
    OFF = "0"
    TORCH = "1"
    INTERPRET = "interpret"


def _read(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _switch(name: str, default: bool) -> bool:
    value = _read(name)
    if not value:
        return default
    if value not in _ON + _OFF:
        raise SetupError(f"{name}={value!r} is not understood: set it to 1 or 0.")
    return value in _ON


def listed_plugins(host: str) -> list[str]:
    """As the host splits its list. To vLLM, a space is part of a name."""
    names = os.environ.get(f"{host.upper()}_PLUGINS", "").split(",")
    return names if host == "vllm" else [name.strip() for name in names]


def is_selected(host: str = "vllm") -> bool:
    """Whether the user asked for moelora, by MOELORA or by naming it in the host's plugin list."""
    return _switch("MOELORA", "moelora" in listed_plugins(host))


def allows_unsupported() -> bool:
    """Whether to try a host version outside every range."""
    return _switch(OPT_IN, False)


def serves_norms(default: bool) -> bool:
    """Whether adapters may bring norms of their own, for which every norm takes one more kernel."""
    return _switch(NORMS, default)


def serves_expert_dora(default: bool) -> bool:
    """Whether experts may have DoRA, for which a CUDA graph gives up the fused kernels."""
    return _switch(EXPERT_DORA, default)


def has_int8_experts() -> bool:
    """Whether the pool rounds the experts' factors to 8 bits."""
    if (value := _read(EXPERT_BITS)) not in ("", "8", "16"):
        raise SetupError(f"{EXPERT_BITS}={value!r} is not understood: set it to 8 or 16.")
    return value == "8"


def cpu_mode() -> CpuMode:
    value = _read("MOELORA_CPU")
    if not value or value in _OFF:
        return CpuMode.OFF
    if value in _ON:
        return CpuMode.TORCH
    if value == "interpret":
        return CpuMode.INTERPRET
    raise SetupError(f"MOELORA_CPU={value!r} is not understood: set it to 1, interpret or 0.")


def _amount(name: str, unit: int, wanted: str) -> float | None:
    value = _read(name)
    if not value:
        return None
    try:
        amount = float(value) * unit
    except ValueError:
        amount = math.nan
    if not 1 <= amount < 2**63:
        raise SetupError(f"{name}={value!r} is not {wanted}, such as 7.5.")
    return amount


def _size(name: str) -> int | None:
    size = _amount(name, 2**30, "a size: give a positive number of GiB")
    return None if size is None else int(size)


def pool_bytes() -> int | None:
    """The adapter budget that MOELORA_POOL_GB sets, or None for the default."""
    return _size("MOELORA_POOL_GB")


def cpu_bytes() -> int | None:
    """Each worker's CPU memory for adapters, from MOELORA_HOST_GB, or None for the default."""
    return _size("MOELORA_HOST_GB")


def read_timeout() -> float:
    """The seconds for which a read of an adapter may make no progress."""
    wanted = "a time: give a positive number of seconds"
    return (_amount("MOELORA_READ_TIMEOUT", 1000, wanted) or 30_000) / 1000


def config_folder() -> Path:
    """Where `moelora tune` writes, and where tuned configs are looked for first."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("MOELORA_CONFIG_DIR", "").strip() or os.path.join(cache, "moelora")
    return Path(os.path.abspath(os.path.expanduser(folder)))
