"""In place of `sgl_kernel`, which SGLang's CPU engine imports even where it calls none of it."""

from collections.abc import Callable
from typing import Any, NoReturn


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(f"This model needs sgl_kernel.{name}. Run it on a GPU.")

    return refuse
