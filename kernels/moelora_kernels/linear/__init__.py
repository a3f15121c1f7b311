"""LoRA on one linear layer: a shrink and an expand around the layer's own GEMM."""
