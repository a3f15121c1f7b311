"""An output folder that appears whole or not at all, and never touches the input."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from moelora_plugin.errors import SetupError
from moelora_plugin.terminal import cause


def _check(output: Path, source: Path) -> None:
    folder = source.parent if source.is_file() else source
    # By identity, not by name: links and bind mounts give one folder several names.
    if any(place.exists() and place.samefile(folder) for place in (output, *output.parents)):
        raise SetupError(f"{str(output)!r} is the adapter's own folder, or in it. Name another.")
    if os.path.lexists(output) and (not output.is_dir() or any(output.iterdir())):
        raise SetupError(f"{str(output)!r} already exists. Name a new or empty folder.")


@contextlib.contextmanager
def staged(output: Path, source: Path) -> Iterator[Path]:
    """Yields a folder that takes the place of `output` if the block ends without an error."""
    output = Path(os.path.realpath(os.path.expanduser(output)))
    try:
        _check(output, source)
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".moelora-", dir=output.parent) as scratch:
            folder = Path(scratch, "adapter")  # scratch itself is for its owner's eyes only
            folder.mkdir()
            yield folder
            for path in folder.iterdir():
                path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            folder.rename(output)  # fails if something has filled `output` meanwhile
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or cause(error)
        raise SetupError(
            f"{str(output)!r} cannot be written ({reason}). Name a writable place with room."
        ) from error
