"""The toy model and its tasks, for `moelora demo`, the examples and the tests."""
