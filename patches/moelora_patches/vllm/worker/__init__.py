"""Runs in each worker: the LoRA manager, reading adapters, and the start-up checks."""
