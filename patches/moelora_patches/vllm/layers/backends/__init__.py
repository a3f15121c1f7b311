"""The experts backends that moelora serves. Importing any of them imports nothing of vLLM."""
