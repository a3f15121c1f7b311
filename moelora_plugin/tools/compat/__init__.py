"""`moelora compat`: judge host versions by their seams, or by the engine tests."""
