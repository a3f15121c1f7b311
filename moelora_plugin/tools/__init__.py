"""`moelora inspect`, `convert` and `verify`, and what they share."""
