"""The engine-independent half of moelora: settings, hooks, adapters, the pool and the CLI."""
