"""vLLM's general entry point.

vLLM only logs a failed import and then serves stock, but stops on an error from the call. So
this module imports nothing that can fail, and everything else is imported in the call.
"""

import importlib

from moelora_plugin import settings


def apply_patches(host: str) -> None:
    from moelora_plugin import compat

    module = compat.patch_module_for(host, compat.installed_version(host))
    importlib.import_module(module).apply()


def register_vllm() -> None:
    """Safe to call twice, and in every process."""
    settings.cpu_mode()  # vLLM swallows the errors of a platform plugin, so a typo is caught here
    if settings.is_selected():
        settings.pool_bytes()  # likewise, before the model takes minutes to load
        settings.host_bytes()
        apply_patches("vllm")
