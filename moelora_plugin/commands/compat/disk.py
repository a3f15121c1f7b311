"""Stop before a download that would fill the disk."""

import shutil
from pathlib import Path

from moelora_plugin.errors import SetupError


def require_free(folder: Path, gibibytes: int, remedy: str) -> None:
    """`folder` need not exist yet."""
    existing = next(one for one in (folder, *folder.absolute().parents) if one.exists())
    free = shutil.disk_usage(existing).free / 2**30
    if free < gibibytes:
        raise SetupError(
            f"This needs {gibibytes} GiB in {str(folder)!r}, which has {free:.1f} GiB free: "
            f"make room, or {remedy}."
        )
