"""The symbols of vLLM that moelora patches or reads, as data, and their decorators."""
