"""The hosts' general entry points.

A host only logs a failed import, and then serves stock. So this module imports nothing that can
fail, and everything else is imported in the call.
"""

import importlib
import logging

from moelora_plugin import settings
from moelora_plugin.errors import SetupError


def apply_patches(host: str) -> None:
    from moelora_plugin import compat

    version = compat.installed_version(host)
    patches = importlib.import_module(compat.patch_module_for(host, version))
    try:
        patches.apply()
    except (ImportError, AttributeError) as error:  # a host symbol that no patch target declares
        patches.undo()
        raise SetupError(
            f"moelora cannot attach to this host: {error}. {compat.remedy(host)}"
        ) from error
    if caution := compat.caution(host, version):
        logging.getLogger(f"{host}.moelora").warning(caution)  # through the host's handlers


def register_vllm() -> None:
    """Safe to call twice, and in every process."""
    settings.cpu_mode()  # vLLM swallows the errors of a platform plugin, so a typo is caught here
    if settings.is_selected():
        settings.pool_bytes()  # likewise, before the model takes minutes to load
        settings.cpu_bytes()
        settings.read_timeout()
        apply_patches("vllm")


def register_sglang() -> None:
    """SGLang only logs a plugin's exception, and would then serve with its own LoRA."""
    try:
        if settings.is_selected("sglang"):
            settings.cpu_mode()
            settings.pool_bytes()
            settings.read_timeout()
            apply_patches("sglang")
    except Exception as error:
        raise SystemExit(f"moelora stops the start: {error}") from error
