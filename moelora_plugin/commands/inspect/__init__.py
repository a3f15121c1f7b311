"""`moelora inspect`: what an adapter holds, and whether it will load."""
