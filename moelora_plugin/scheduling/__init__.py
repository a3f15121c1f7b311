"""What is read, placed and evicted, and when a request may run. In the engine's process."""
