"""Look a host version up in compat_matrix.yaml."""

from dataclasses import dataclass
from importlib import metadata, resources

import yaml
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from moelora_plugin.errors import SetupError


@dataclass(frozen=True)
class HostRange:
    versions: str
    patch_module: str
    tested: list[str]


def host_ranges(host: str) -> list[HostRange]:
    text = resources.files("moelora_plugin").joinpath("compat_matrix.yaml").read_text("utf-8")
    return [HostRange(**row) for row in yaml.safe_load(text)["hosts"][host]]


def remedy(host: str) -> str:
    newest = max((version for row in host_ranges(host) for version in row.tested), key=Version)
    return f"Install {host}=={newest}, or set MOELORA=0 to serve with {host}'s own LoRA."


def installed_version(host: str) -> str:
    try:
        return metadata.version(host)
    except metadata.PackageNotFoundError as error:
        raise SetupError(
            f'{host} is not installed. In the moelora checkout, run: pip install ".[{host}]"'
        ) from error


def measured_versions() -> dict[str, str]:
    """Of the packages on which a timing depends."""
    return {name: metadata.version(name) for name in ("moelora", "vllm", "torch", "triton")}


def patch_module_for(host: str, version: str) -> str:
    """Development, candidate and local builds count as the release that they name."""
    ranges = host_ranges(host)
    try:
        release = Version(version).base_version
    except InvalidVersion:
        release = "0"
    for row in ranges:
        if release in SpecifierSet(row.versions):
            return row.patch_module
    supported = " or ".join(row.versions for row in ranges)
    raise SetupError(
        f"moelora supports {host} {supported}, but {version} is installed. {remedy(host)}"
    )
