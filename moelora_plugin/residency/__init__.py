"""Which adapters are in host memory and in the pool, and when a request may run."""
