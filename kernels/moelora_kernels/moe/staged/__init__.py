"""The staged path: LoRA in the activation and the sum, around the host's two GEMMs."""
