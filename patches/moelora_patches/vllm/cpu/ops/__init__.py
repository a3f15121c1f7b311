"""Torch stand-ins for vLLM's compiled ops and kernels."""
