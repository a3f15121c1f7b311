"""One cached virtual environment for each release, with the checkout linked into it."""

import hashlib
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from moelora_plugin.commands.compat import disk
from moelora_plugin.commands.compat.releases import Release, uv

# vLLM with torch and its CUDA libraries takes 9 GiB.
_GIBIBYTES = 12
# The tests' reference needs fused experts, and releases that ask for 4 fail on a later 5.
_TRANSFORMERS_5 = "transformers>=5.6,<5.21"
# What SGLang asks for and its CPU engine never imports: gigabytes, and most of it needs a GPU.
_NOT_FOR_THE_CPU = (
    *("sgl-", "sglang-", "flash", "cuda-", "nvidia-cutlass", "nvidia-mathdx", "nvshmem", "smg-"),
    *("humming-", "quack-", "tilelang", "kernels", "torch-memory-saver", "torchaudio"),
    *("torchcodec", "tml-", "deepseek-", "datasets", "modelscope", "outlines", "numba", "timm"),
)
_UNDECLARED = ("jsonschema", "dill")  # it counts on getting them through those


@dataclass(frozen=True)
class Environment:
    release: Release
    checkout: Path
    cache: Path

    @property
    def folder(self) -> Path:
        return self.cache / f"{self.release.host}-{self.release.version}"

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def _stamp(self) -> Path:
        return self.folder / ".moelora-ready"

    def _recipe(self) -> str:
        """Changes with whatever would change the environment."""
        wheel = self.release.wheel
        inputs = (self.release.requirement, wheel and wheel.stat().st_mtime_ns, str(self.checkout))
        project = (self.checkout / "pyproject.toml").read_bytes()
        return hashlib.sha256(repr((inputs, project, sys.version)).encode()).hexdigest()

    @property
    def is_ready(self) -> bool:
        has_files = self.python.exists() and self._stamp.is_file()
        return has_files and self._stamp.read_bytes() == self._recipe().encode()

    def build(self) -> None:
        """The stamp is written last, so that an interrupted build starts again."""
        uv("venv", "--clear", "--python", sys.executable, self.folder)
        # Without bytecode, every engine process would compile its imports again.
        into = "--python", str(self.python), "--compile-bytecode"
        project = "--editable", f"{self.checkout}[test]"
        if self.release.host == "sglang":
            self.release.install(*into, "--no-deps")
            uv("pip", "install", *into, *project, *self._needs_of_sglang(), *_UNDECLARED)
        else:
            self.release.install(*into, *project)
        if any(self.folder.glob("lib/*/site-packages/transformers-4.*.dist-info")):
            uv("pip", "install", *into, _TRANSFORMERS_5)
        self._stamp.write_text(self._recipe())

    def _needs_of_sglang(self) -> list[str]:
        (info,) = self.folder.glob("lib/*/site-packages/sglang-*.dist-info")
        needs = map(Requirement, metadata.PathDistribution(info).requires or ())
        return [
            str(one)
            for one in needs
            if not canonicalize_name(one.name).startswith(_NOT_FOR_THE_CPU)
            and (one.marker is None or one.marker.evaluate({"extra": ""}))
        ]


def require_room(environments: list[Environment]) -> None:
    if missing := [one for one in environments if not one.is_ready]:
        needed = _GIBIBYTES * len(missing)
        disk.require_free(missing[0].cache, needed, "give --cache-dir on another disk")
        # On the same disk, an environment's files are links to these, and take no room again.
        disk.require_free(Path(uv("cache", "dir")), needed, "set UV_CACHE_DIR to another disk")
