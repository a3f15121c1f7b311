"""The plugin manager behind the hooks."""

import functools
import importlib

import pluggy

from moelora_plugin import hookspecs
from moelora_plugin.errors import SetupError

_BUILT_IN = (
    "moelora_plugin.tuning.plan_rule",
    "moelora_plugin.tuning.lookup",
    "moelora_plugin.adapters.formats.built_in",
)


@functools.cache
def plugin_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("moelora")
    manager.add_hookspecs(hookspecs)
    for name in _BUILT_IN:
        manager.register(importlib.import_module(name))
    try:
        manager.load_setuptools_entrypoints("moelora")
        manager.check_pending()
    except Exception as error:
        raise SetupError(
            f"A package in the entry-point group 'moelora' failed to load ({error!r}). "
            "Repair or uninstall it."
        ) from error
    return manager
