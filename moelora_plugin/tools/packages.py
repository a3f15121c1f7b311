"""Optional packages that a command cannot do without."""

from importlib.util import find_spec

from moelora_plugin.errors import SetupError

_EXTRAS = {"vllm": "vllm", "peft": "tools", "transformers": "tools"}
_EXTRAS |= {"griffe": "compat", "uv": "compat"}


def require(purpose: str, *packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise SetupError(
                f'{purpose} needs {package}: run pip install ".[{_EXTRAS[package]}]" in the '
                "moelora checkout."
            )
