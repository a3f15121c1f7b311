"""Which patch module serves a host version, and how far to trust it."""

from dataclasses import dataclass
from enum import Enum
from importlib import metadata

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from moelora_plugin.compat import matrix
from moelora_plugin.errors import SetupError
from moelora_plugin.settings import OPT_IN, allows_unsupported


class Standing(Enum):
    TESTED = "tested"
    UNTESTED = "untested"  # inside a range
    UNSUPPORTED = "unsupported"  # outside every range


@dataclass(frozen=True)
class Match:
    standing: Standing
    range: matrix.HostRange  # the nearest one, if the version is unsupported


def _parse(version: str) -> Version | None:
    """None if it names no release. A checkout without tags builds as 0.1.devN, whatever its age."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        return None
    return None if parsed.is_devrelease and parsed.release <= (0, 1) else parsed


def is_since(version: str, first: str) -> bool:
    """A build that names no release counts as the newest."""
    parsed = _parse(version)
    return parsed is None or Version(parsed.base_version) >= Version(first)


def match(ranges: list[matrix.HostRange], version: str) -> Match:
    """Development, candidate and local builds belong to the range of the release that they name."""
    if (parsed := _parse(version)) is None:
        return Match(Standing.UNSUPPORTED, ranges[-1])
    release = Version(parsed.base_version)
    for row in ranges:
        if release in SpecifierSet(row.versions):
            # A local label, such as +cu129, marks another build of the same source.
            is_tested = Version(parsed.public) in map(Version, row.tested)
            return Match(Standing.TESTED if is_tested else Standing.UNTESTED, row)
    older = [row for row in ranges if any(Version(one) < release for one in row.tested)]
    return Match(Standing.UNSUPPORTED, older[-1] if older else ranges[0])


def remedy(host: str) -> str:
    newest = matrix.load(host).tested[-1]
    return f"Install {host}=={newest}, or set MOELORA=0 to serve with {host}'s own LoRA."


def installed_version(host: str) -> str:
    try:
        return metadata.version(host)
    except metadata.PackageNotFoundError as error:
        raise SetupError(
            f'{host} is not installed. In the moelora checkout, run: pip install ".[{host}]"'
        ) from error


def measured_versions(host: str = "vllm") -> dict[str, str]:
    """Of the packages on which a timing depends."""
    return {name: metadata.version(name) for name in ("moelora", host, "torch", "triton")}


def patch_module_for(host: str, version: str) -> str:
    """Refuses an unsupported version, unless the user has opted in."""
    ranges = matrix.load(host).ranges
    found = match(ranges, version)
    if not allows_unsupported() and found.standing is Standing.UNSUPPORTED:
        supported = " or ".join(row.versions for row in ranges)
        raise SetupError(
            f"moelora supports {host} {supported}, but {version} is installed. {remedy(host)} "
            f"To try it anyway, set {OPT_IN}=1."
        )
    return found.range.patch_module


def require_since(host: str, first: str, what: str) -> None:
    """For a command that drives more of the host than serving does."""
    patch_module_for(host, version := installed_version(host))
    if not is_since(version, first):
        raise SetupError(f"{what} needs {host} {first} or later, but {version} is installed.")


def caution(host: str, version: str) -> str | None:
    """What to tell someone who serves on this version, or None if it is tested."""
    found = match(matrix.load(host).ranges, version)
    if found.standing is Standing.TESTED:
        return None
    newest = max(found.range.tested, key=Version)
    advice = f"Check your adapters with `moelora verify`, or install {host}=={newest}."
    if found.standing is Standing.UNTESTED:
        return f"moelora has not been tested on {host} {version}. {advice}"
    return (
        f"moelora does not support {host} {version}. {OPT_IN} makes it try the patches for "
        f"{found.range.versions}, which may give wrong results. {advice}"
    )
