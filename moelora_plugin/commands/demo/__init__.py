"""`moelora demo`."""
