"""`moelora compat`: judge host versions by their patch targets, or by the engine tests."""
