"""A host's logger, without one warning that moelora makes untrue."""

import logging
from typing import Any


class WithoutWarning(logging.LoggerAdapter):
    def __init__(self, logger: logging.Logger, beginning: str) -> None:
        super().__init__(logger)
        self._beginning = beginning

    def __getattr__(self, name: str) -> Any:
        return getattr(self.logger, name)

    def warning(self, msg: object, *args: Any, **kwargs: Any) -> None:
        if not str(msg).startswith(self._beginning):
            self.logger.warning(msg, *args, **{"stacklevel": 2, **kwargs})
