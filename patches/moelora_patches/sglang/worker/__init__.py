"""The LoRA manager in each of SGLang's model runners."""
