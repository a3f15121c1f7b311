"""Run a checkout's engine tests in one environment."""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import moelora_plugin
from moelora_plugin.commands.compat.report import Verdict
from moelora_plugin.errors import SetupError
from moelora_plugin.settings import OPT_IN

_TESTS = {"vllm": Path("tests", "engine"), "sglang": Path("tests", "sglang")}
_SWEEP = Path("tests", "sweep", "test_sweep.py")
# These would point the tests at other code, or at the user's own settings.
_NOT_INHERITED = (
    "MOELORA",
    "PYTEST_",
    "PYTHONPATH",
    "VIRTUAL_ENV",
    "VLLM_PLUGINS",
    "SGLANG_PLUGINS",
)
_STDERR = 2


@dataclass(frozen=True)
class Options:
    selection: str | None
    gpu: bool
    full_matrix: bool
    sweep: bool = False
    frameworks: bool = False

    def for_pytest(self, host: str) -> list[str]:
        selection = [f"-k={self.selection}"] if self.selection else []
        if self.sweep:
            place = host if host != "vllm" else "gpu" if self.gpu else "cpu"
            return [f"{_SWEEP}::test_on_{place}", "-m", "sweep", *selection]
        if self.frameworks:
            return [str(_TESTS[host]), "-m", "frameworks", *selection]
        return [
            str(_TESTS[host]),
            *selection,
            *(["-m", "gpu"] if self.gpu else []),
            *(["--full-matrix"] if self.full_matrix else []),
        ]


def find_checkout(given: Path | None) -> Path:
    for folder in [given] if given else [Path(moelora_plugin.__file__).parents[1], Path()]:
        if (folder / _TESTS["vllm"]).is_dir() and (folder / "pyproject.toml").is_file():
            return folder.resolve()
    raise SetupError(
        "The engine tests are in moelora's source: give --checkout a clone of it, or use --quick."
    )


def run(python: Path, checkout: Path, options: Options, host: str = "vllm") -> Verdict:
    variables = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
    variables |= {OPT_IN: "1", "PATH": os.pathsep.join([str(python.parent), *os.get_exec_path()])}
    with tempfile.TemporaryDirectory(prefix="moelora-compat-") as folder:
        report = Path(folder, "report.xml")
        status = subprocess.run(
            [python, "-m", "pytest", *options.for_pytest(host), f"--junit-xml={report}"],
            cwd=checkout,
            env=variables,
            stdout=_STDERR,  # pytest shows its own progress, and stdout is for results
        ).returncode
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    failed = [one for one in cases if one.findall("failure") or one.findall("error")]
    skipped = [one for one in cases if one.findall("skipped") and one not in failed]
    passed = len(cases) - len(failed) - len(skipped)
    faults = [f"{one.get('classname')}::{one.get('name')}".removeprefix("::") for one in failed]
    if not faults and (status or not passed):
        faults = [f"pytest ran no test to its end, or stopped early (status {status})."]
    device = "GPU" if options.gpu else "CPU"
    return Verdict(
        f"{device}: {passed} passed, {len(failed)} failed, {len(skipped)} skipped", faults
    )
