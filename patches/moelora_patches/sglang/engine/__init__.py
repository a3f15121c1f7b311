"""Patches for SGLang's scheduler, and for the process that takes its requests."""
