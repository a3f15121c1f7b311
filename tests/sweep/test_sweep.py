"""The sweep itself, as `pytest -m sweep` and `moelora compat --sweep` run it."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from catalogue import recipes

from moelora_plugin.compat import sweep_result

pytestmark = pytest.mark.sweep


def _sweep(session, device, folder, host="vllm"):
    """The selected families in one process, which imports the host once for all of them."""
    place = device if host == "vllm" else host
    tests = [one for one in session.items if one.originalname == f"test_on_{place}"]
    command = [sys.executable, Path(__file__).with_name("sweep.py"), f"--device={device}"]
    command += [f"--host={host}", f"--out={folder}", f"--result={folder / 'result.json'}"]
    command += [f"--jobs={min(len(os.sched_getaffinity(0)), 8)}"]
    subprocess.run([*command, *(one.callspec.params["family"] for one in tests)])
    return sweep_result.decode((folder / "result.json").read_bytes())


@pytest.fixture(scope="module")
def on_cpu(request, tmp_path_factory):
    return _sweep(request.session, "cpu", tmp_path_factory.mktemp("cpu"))


@pytest.fixture(scope="module")
def on_gpu(request, tmp_path_factory):
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    return _sweep(request.session, "gpu", tmp_path_factory.mktemp("gpu"))


@pytest.fixture(scope="module")
def on_sglang(request, tmp_path_factory):
    if not importlib.util.find_spec("sglang"):
        pytest.skip("`moelora compat --host sglang --sweep` runs these")
    return _sweep(request.session, "cpu", tmp_path_factory.mktemp("sglang"), "sglang")


def _check(result, family, device, host="vllm"):
    run = result[family].runs[device]
    assert run.passed, run
    if recorded := sweep_result.load(host)[family].runs.get(device):
        assert set(recorded.named("right")).isdisjoint(run.named("refused")), run


@pytest.mark.parametrize("family", recipes("cpu"))
def test_on_cpu(family, on_cpu):
    _check(on_cpu, family, "cpu")


@pytest.mark.parametrize("family", recipes("gpu"))
def test_on_gpu(family, on_gpu):
    _check(on_gpu, family, "gpu")


@pytest.mark.parametrize("family", recipes("cpu", "sglang"))
def test_on_sglang(family, on_sglang):
    _check(on_sglang, family, "cpu", "sglang")
