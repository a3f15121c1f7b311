"""vLLM's general entry point.

vLLM only logs a failed import and then serves stock, but stops on an error from the call. So
this module imports nothing that can fail, and everything else is imported in the call.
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
    except (ImportError, AttributeError) as error:  # a host symbol that no seam declares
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
        settings.host_bytes()
        apply_patches("vllm")
