"""Errors that a user can act on. Each message names the cause and the remedy."""


class MoeLoraError(Exception):
    """Base of the errors that the CLI prints as one sentence."""


class SetupError(MoeLoraError, RuntimeError):
    """A setting, host or base model that moelora cannot serve."""


class AdapterError(MoeLoraError, ValueError):
    """An adapter that cannot be served as it was saved."""


class AdapterNotFoundError(AdapterError):
    """There is no adapter at a path."""
