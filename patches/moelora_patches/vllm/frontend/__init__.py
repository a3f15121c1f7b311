"""Runs in the process that takes requests: the API server, or the caller of `LLM`."""
