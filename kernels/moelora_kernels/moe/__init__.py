"""LoRA on one MoE layer. `paths.py` gives the order in which the kernels run."""
