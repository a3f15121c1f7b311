"""One folder for each command, and what they share. Only `cli.py` imports it."""
