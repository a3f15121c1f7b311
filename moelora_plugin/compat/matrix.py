"""The contents of compat_matrix.yaml."""

from importlib import resources

import msgspec
import yaml
from packaging.version import Version


class _Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Devices(_Record, frozen=True):
    """What an engine served adapters with. Empty where none has."""

    cpu: str = ""
    gpu: str = ""


class HostRange(_Record, frozen=True):
    versions: str
    patch_module: str
    features: list[str]
    tested: dict[str, Devices]


class Row(_Record, frozen=True):
    """A family or a layout, with the host versions on which it passed."""

    name: str
    model_type: str = ""
    cpu: list[str] = []
    gpu: list[str] = []
    note: str = ""


class Framework(_Record, frozen=True):
    """An RL framework, as its tests install it."""

    name: str
    packages: list[str]  # installed without their dependencies, most of which are for training
    needs: list[str]  # to import the part that drives the engine


class HostMatrix(_Record, frozen=True):
    ranges: list[HostRange]
    families: list[Row]
    layouts: list[Row]
    frameworks: list[Framework] = []

    @property
    def tested(self) -> list[str]:
        """Oldest first."""
        return sorted((version for row in self.ranges for version in row.tested), key=Version)


def load(host: str) -> HostMatrix:
    text = resources.files("moelora_plugin").joinpath("compat_matrix.yaml").read_text("utf-8")
    return msgspec.convert(yaml.safe_load(text)["hosts"][host], HostMatrix)
