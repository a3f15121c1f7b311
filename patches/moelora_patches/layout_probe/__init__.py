"""Where a host puts each row and column of a checkpoint, found in the worker as it starts."""
