"""Judge each release in turn."""

import functools
import importlib
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

from tqdm import tqdm

from moelora_plugin import compat
from moelora_plugin.commands.compat import disk, suite
from moelora_plugin.commands.compat.environments import Environment, require_room
from moelora_plugin.commands.compat.releases import Release, UnavailableError
from moelora_plugin.commands.compat.report import Result, Verdict
from moelora_plugin.compat import matrix
from moelora_plugin.errors import SetupError
from moelora_plugin.settings import HOSTS

_WHEEL_GIBIBYTES = 2  # unpacked


def _judge(release: Release, check: Callable[[Release, str], Verdict]) -> Result:
    found = compat.match(matrix.load(release.host).ranges, release.version)
    module = found.range.patch_module
    try:
        summary, faults = check(release, module)
    except UnavailableError as error:
        advice = "Check the version, and uv's access to your package index."
        summary, faults = "not available", [str(error), advice]
    return Result(release.version, found.standing.value, module, not faults, summary, faults)


def check_targets(releases: Sequence[Release]) -> list[Result]:
    from moelora_plugin.commands.compat import wheel_targets

    triton_folder = Path(str(metadata.distribution("triton").locate_file("")))
    installed_triton_faults = functools.cache(
        functools.partial(wheel_targets.faults, triton_folder, "triton")
    )

    def check(release: Release, patch_module: str) -> Verdict:
        declared = importlib.import_module(patch_module).TARGETS
        targets = [target for target in declared if target.is_in(release.version)]
        with tempfile.TemporaryDirectory(prefix="moelora-compat-") as folder:
            release.unpack(Path(folder))
            wheel_targets.mark_packages(Path(folder, release.host))
            faults = wheel_targets.faults(Path(folder), release.host, targets)
        faults += installed_triton_faults(tuple(t for t in targets if t.path.startswith("triton")))
        return Verdict(f"{len(targets) - len(faults)} of {len(targets)} patch targets", faults)

    disk.require_free(Path(tempfile.gettempdir()), _WHEEL_GIBIBYTES, "set TMPDIR to another disk")
    return [_judge(one, check) for one in tqdm(releases, unit="wheel", leave=False, disable=None)]


def run_suites(
    releases: Sequence[Release], checkout: Path, cache: Path, options: suite.Options
) -> list[Result]:
    def check(release: Release, patch_module: str) -> Verdict:
        environment = Environment(release, checkout, cache)
        if not environment.is_ready:
            print(f"Building {environment.folder}, which takes minutes.", file=sys.stderr)
            environment.build()
        title = f"{HOSTS[release.host]} {release.version}"
        print(f"Testing {title} in {environment.folder}.", file=sys.stderr)
        return suite.run(environment.python, checkout, options, release.host)

    try:
        require_room([Environment(one, checkout, cache) for one in releases])
        cache.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(
            f"{str(cache)!r} cannot be used ({error.strerror}): give --cache-dir a writable folder."
        ) from error
    return [_judge(one, check) for one in releases]
