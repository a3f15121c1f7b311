"""LoRA on SGLang's layers, and the set-ups that are refused."""
