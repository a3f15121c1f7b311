"""MoE LoRA kernels in Triton, each with a plain torch twin."""
