"""moelora inside vLLM."""
