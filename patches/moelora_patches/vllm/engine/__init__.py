"""Runs in vLLM's engine core, beside its scheduler. It never opens a file."""
