"""One patch module for each range in compat_matrix.yaml, and what older releases lack."""
