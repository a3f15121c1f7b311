"""Change a host all at once or not at all, and take the change back."""

import importlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from moelora_plugin.compat import is_since
from moelora_plugin.errors import SetupError

HostMethod = Callable[..., Any]
_ABSENT = object()


@dataclass(frozen=True)
class PatchTarget:
    """A host symbol, as `module:dotted.name`, and the parameters that we rely on."""

    path: str
    parameters: tuple[str, ...] = ()
    _: KW_ONLY
    since: str = "0"  # the first release in which we rely on it
    before: str | None = None
    # For what only instances have, or only a worker may import. The start does not look for it.
    is_source_only: bool = False

    def is_in(self, version: str) -> bool:
        is_over = self.before is not None and is_since(version, self.before)
        return is_since(version, self.since) and not is_over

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


def require(targets: Sequence[PatchTarget], remedy: str) -> None:
    importable = [target for target in targets if not target.is_source_only]
    if faults := [fault for target in importable if (fault := target.fault())]:
        raise SetupError(f"moelora cannot attach to this host: {'; '.join(faults)}. {remedy}")


class Patches:
    def __init__(self) -> None:
        self._originals: list[tuple[Any, str, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._originals)

    def replace(self, target: PatchTarget, decorate: Callable[[Any], Any]) -> None:
        owner, name = target.locate()
        original = vars(owner).get(name, _ABSENT)  # what it only inherits must not stay behind
        setattr(owner, name, decorate(getattr(owner, name)))
        self._originals.append((owner, name, original))

    def add(self, owner: PatchTarget, name: str, value: Any) -> None:
        """Gives a host class an attribute of our own."""
        host_class = getattr(*owner.locate())
        setattr(host_class, name, value)
        self._originals.append((host_class, name, _ABSENT))

    def undo(self) -> None:
        while self._originals:
            owner, name, original = self._originals.pop()
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
