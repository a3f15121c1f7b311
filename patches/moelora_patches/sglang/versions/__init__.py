"""One patch module for each range of releases in compat_matrix.yaml."""
