"""`moelora bench`: base, stock and moelora side by side."""
