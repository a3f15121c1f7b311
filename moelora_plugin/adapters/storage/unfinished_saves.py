"""Tell whether a save has ended: nobody writes its files, and they have stopped changing."""

import contextlib
import fcntl
import os
import re
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from moelora_plugin.adapters.storage.timeouts import note_progress, pause
from moelora_plugin.errors import AdapterError

# How long the files must have rested. A writer holds none of them open between two of them.
QUIET_SECONDS = 0.2
QUIET_SECONDS_IF_PARTLY_NEW = 1.0  # the older files may be the next to be written
QUIET_SECONDS_IF_WRITERS_UNSEEN = 2.0
POLL_SECONDS = 0.05

_LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs", "bcachefs", "f2fs", "zfs", "tmpfs", "overlay"}
_DELEGATING = {"nfs", "nfs4", "cifs", "smb3"}  # they refuse a lease for other reasons too


class UnfinishedSaveError(AdapterError):
    def __init__(self, path: Path, what: str) -> None:
        super().__init__(
            f"{str(path)!r} {what}, so it may hold parts of two saves. Load it once the save has "
            "ended, or save each version to a folder of its own."
        )


def changed(path: Path) -> UnfinishedSaveError:
    return UnfinishedSaveError(path, "kept changing while it was read")


class Stamp(NamedTuple):
    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # unlike the time of modification, no writer can set it back
    are_writers_seen: bool


def _file_system(descriptor: int) -> str | None:
    with contextlib.suppress(OSError):
        about = Path(f"/proc/self/fdinfo/{descriptor}").read_text()
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
        mount = re.search(r"mnt_id:\s*(\d+)", about)
        if line := mount and re.search(rf"^{mount[1]} .*? - (\S+)", mounts, re.MULTILINE):
            return line[1]
    return None


def _has_writer(descriptor: int) -> bool | None:
    """Linux grants a read lease only while no process has the file open or mapped for writing.

    None if that cannot be known: only a file's owner may ask, and other machines do not show.
    """
    try:
        # A writer that comes during the lease sends us a signal. The default one would be fatal.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return None if _file_system(descriptor) in _DELEGATING else True
    except OSError:
        return None
    return False if _file_system(descriptor) in _LOCAL else None


def stamp(path: Path) -> Stamp:
    """Raises if the file is being written. It is opened, since only that makes NFS ask again."""
    with path.open("rb", buffering=0) as file:
        has_writer, status = _has_writer(file.fileno()), os.fstat(file.fileno())
    note_progress()
    if has_writer:
        raise UnfinishedSaveError(path, "is open for writing")
    times = status.st_mtime_ns, status.st_ctime_ns
    return Stamp(status.st_dev, status.st_ino, status.st_size, *times, has_writer is False)


def check_unchanged(stamps: dict[Path, Stamp]) -> None:
    for path, before in stamps.items():
        if stamp(path) != before:
            raise changed(path)


def check_no_successor(weights: Path, names: Iterable[str]) -> None:
    """safetensors and rsync write a file under another name first, beside a config that is new."""
    for name in names:
        if name.startswith(".tmp") or (weights.name in name and name != weights.name):
            with contextlib.suppress(OSError):  # renamed since, or another user's
                if weights.with_name(name).is_file():
                    stamp(weights.with_name(name))


def wait_until_quiet(stamps: dict[Path, Stamp]) -> None:
    times = [one.changed_ns / 1e9 for one in stamps.values()]
    if not all(one.are_writers_seen for one in stamps.values()):
        quiet = QUIET_SECONDS_IF_WRITERS_UNSEEN
    elif max(times) - min(times) > QUIET_SECONDS:
        quiet = QUIET_SECONDS_IF_PARTLY_NEW
    else:
        quiet = QUIET_SECONDS
    age = max(0, time.time() - max(times))  # a file server's clock may be ahead
    end = time.monotonic() + quiet - age
    while (left := end - time.monotonic()) > 0:
        pause(min(left, POLL_SECONDS))
        check_unchanged(stamps)
