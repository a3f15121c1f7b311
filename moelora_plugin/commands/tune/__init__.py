"""`moelora tune`."""
