"""moelora as a user installs it, with the checkout out of reach."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

CHECKOUT = Path(__file__).parents[1]
NOT_INHERITED = ("MOELORA", "PYTHONPATH", "TRITON_INTERPRET", "VLLM_PLUGINS")
PRINT_ORIGINS = """
import moelora_kernels, moelora_patches, moelora_plugin
print(moelora_kernels.__file__, moelora_patches.__file__, moelora_plugin.__file__, sep="\\n")
"""


def run(*command, cwd):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(NOT_INHERITED)}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def copy_of_the_checkout(folder):
    """Uncommitted work is in it, and stale build output is not."""
    listing = run(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT
    )
    for name in listing.split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name, follow_symlinks=False)
    return folder


def wheel(source):
    # By way of the sdist, so that a file missing from either shows.
    uv("build", "--python", sys.executable, cwd=source)
    (built,) = source.glob("dist/*.whl")
    return built


def git_url(source):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Snapshot"]):
        run("git", *identity, *command, cwd=source)
    return f"git+{source.as_uri()}"


def uv(*arguments, cwd):
    run(sys.executable, "-m", "uv", *arguments, cwd=cwd)


def borrow_dependencies(prefix):
    """Links all that is installed here, except moelora, into a folder on the new path."""
    borrowed = prefix / "borrowed"
    borrowed.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "moelora" not in entry.name:
            (borrowed / entry.name).symlink_to(entry)
    (site,) = prefix.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(f"import site; site.addsitedir({str(borrowed)!r})\n")


@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_demo_runs_from_an_install(tmp_path, package):
    source, prefix = copy_of_the_checkout(tmp_path / "source"), tmp_path / "venv"
    venv.create(prefix, symlinks=True)
    python = prefix / "bin" / "python"
    uv("pip", "install", "--no-deps", "--python", python, package(source), cwd=tmp_path)
    shutil.rmtree(source)
    borrow_dependencies(prefix)

    for origin in run(python, "-c", PRINT_ORIGINS, cwd=tmp_path).splitlines():
        assert Path(origin).resolve().is_relative_to(prefix)
    report = json.loads(run(prefix / "bin" / "moelora", "demo", "--json", cwd=tmp_path))
    print(report)
    assert report["moelora_layers"] == report["moe_layers"] > 0
