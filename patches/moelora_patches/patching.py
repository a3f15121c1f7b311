"""Change a host all at once or not at all, and take the change back."""

import importlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from moelora_plugin.errors import SetupError

HostMethod = Callable[..., Any]


@dataclass(frozen=True)
class Seam:
    """A host symbol, as `module:dotted.name`, and the parameters that we rely on."""

    path: str
    parameters: tuple[str, ...] = ()

    def locate(self) -> tuple[Any, str]:
        module, _, dotted = self.path.partition(":")
        *owners, name = dotted.split(".")
        owner = importlib.import_module(module)
        for step in owners:
            owner = getattr(owner, step)
        return owner, name

    def fault(self) -> str | None:
        try:
            symbol = getattr(*self.locate())
        except (ImportError, AttributeError) as error:
            return f"{self.path} is missing ({error})"
        if self.parameters:
            present = inspect.signature(symbol).parameters
            if absent := [name for name in self.parameters if name not in present]:
                return f"{self.path} has no parameter {', '.join(absent)}"
        return None


def require(seams: Sequence[Seam], remedy: str) -> None:
    if faults := [fault for seam in seams if (fault := seam.fault())]:
        raise SetupError(f"moelora cannot attach to this host: {'; '.join(faults)}. {remedy}")


class Patches:
    def __init__(self) -> None:
        self._originals: list[tuple[Any, str, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._originals)

    def replace(self, seam: Seam, decorate: Callable[[Any], Any]) -> None:
        owner, name = seam.locate()
        original = getattr(owner, name)
        setattr(owner, name, decorate(original))
        self._originals.append((owner, name, original))

    def undo(self) -> None:
        while self._originals:
            setattr(*self._originals.pop())
