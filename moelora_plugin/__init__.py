"""The engine-independent half of moelora: settings, hooks, adapters, the pool and the CLI."""

from moelora_plugin.from_memory import load_adapter, load_adapter_async

__all__ = ["load_adapter", "load_adapter_async"]
