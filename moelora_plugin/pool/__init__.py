"""A worker's adapters on the GPU, the batch's slots, and the threads that read adapters."""
