"""The plain torch twin of each kernel, for tests and for MOELORA_CPU=1."""
