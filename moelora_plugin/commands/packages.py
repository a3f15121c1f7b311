"""Optional packages that a command cannot do without."""

from importlib.util import find_spec

from moelora_plugin.errors import SetupError

_EXTRAS = {"vllm": "vllm", "sglang": "sglang", "peft": "tools", "transformers": "tools"}
_EXTRAS |= {"griffe": "compat", "uv": "compat"}


def _is_installed(package: str) -> bool:
    """A mere folder of that name has no origin."""
    return (spec := find_spec(package)) is not None and spec.origin is not None


def installed_host() -> str:
    return "sglang" if _is_installed("sglang") and not _is_installed("vllm") else "vllm"


def require(purpose: str, *packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise SetupError(
                f'{purpose} needs {package}: run pip install ".[{_EXTRAS[package]}]" in the '
                "moelora checkout."
            )
