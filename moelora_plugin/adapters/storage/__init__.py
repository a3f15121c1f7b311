"""From a path to tensors in private memory. A read gives one whole save, or fails."""
