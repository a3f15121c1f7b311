"""The LoRA layer classes, and the experts backends that they attach to. In each worker."""
