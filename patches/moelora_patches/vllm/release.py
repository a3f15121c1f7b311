"""Which release of vLLM is installed, for code that several releases share."""

from moelora_plugin import compat


def since(first: str) -> bool:
    """Whether the host is `first` or later."""
    return compat.is_since(compat.installed_version("vllm"), first)
