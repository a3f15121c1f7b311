"""A vLLM platform that runs the official CUDA wheel on CPU tensors. See docs/cpu.md."""
