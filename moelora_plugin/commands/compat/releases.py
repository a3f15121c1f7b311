"""A host's release as the user names it, and fetching it with uv."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from moelora_plugin.errors import MoeLoraError, SetupError
from moelora_plugin.settings import HOSTS

_CAUSE_LENGTH = 400


class UnavailableError(MoeLoraError):
    """A release that could not be fetched or installed. The others are still judged."""


@dataclass(frozen=True)
class Release:
    version: str
    wheel: Path | None = None
    host: str = "vllm"

    @classmethod
    def named(cls, text: str, host: str = "vllm") -> "Release":
        try:
            if not text.endswith(".whl"):
                parsed = Version(text)
                is_short = len(parsed.release) == 2 and str(parsed) == parsed.base_version
                return cls(f"{parsed}.0" if is_short else str(parsed), host=host)
            path = Path(text).expanduser().absolute()
            name, version, *_ = parse_wheel_filename(path.name)
        except (InvalidVersion, InvalidWheelFilename) as error:
            raise SetupError(
                f"{text!r} names no release: give a version such as 0.35.0, or a wheel under "
                "its original file name."
            ) from error
        if name != host or not path.is_file():
            raise SetupError(
                f"There is no {HOSTS[host]} wheel at {text!r}: give one, or a version."
            )
        return cls(str(version), path, host)

    @property
    def requirement(self) -> str:
        return self.host + (f" @ {self.wheel.as_uri()}" if self.wheel else f"=={self.version}")

    def install(self, *options: str | Path) -> None:
        """Only from a wheel: a source archive would run its own code, and build for hours."""
        uv("pip", "install", "--quiet", "--only-binary", self.host, self.requirement, *options)

    def unpack(self, folder: Path) -> None:
        """Its files alone, outside any environment and uv's cache."""
        self.install("--python", sys.executable, "--no-deps", "--no-cache", "--target", folder)


def uv(*arguments: str | Path) -> str:
    done = subprocess.run(
        [sys.executable, "-m", "uv", "--color", "never", *arguments],
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise UnavailableError(" ".join(done.stderr.split())[-_CAUSE_LENGTH:])
    return done.stdout.strip()
