"""Random models, adapters and batches for the benchmark."""
