"""`moelora demo`: train two toy adapters, and serve them through real vLLM."""
