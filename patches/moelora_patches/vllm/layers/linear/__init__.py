"""The linear LoRA layers, their ops, and what they read of the host's layers."""
