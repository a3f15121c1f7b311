"""The vLLM side of `moelora bench`."""
