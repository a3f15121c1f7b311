"""Fused adapters that real releases of PEFT wrote, against what the same release merges."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import save_with_peft
import torch
from reading_back import Loaded
from trainers import Base

OLD_RELEASES = Path(sys.prefix, "old-peft")  # `make setup` fills it


@pytest.fixture(scope="module", params=["0.17.1", "0.18.1", "0.19.0", "installed"])
def saved(request, tmp_path_factory):
    folder, release = tmp_path_factory.mktemp("peft"), request.param
    variables = {"HF_HUB_OFFLINE": "1"}
    if release != "installed":
        if not (OLD_RELEASES / release).is_dir():
            pytest.skip(f"`make setup` installs PEFT {release}")
        variables["PYTHONPATH"] = str(OLD_RELEASES / release)
    command = [sys.executable, save_with_peft.__file__, folder]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert release in ("installed", result.stdout.strip())
    return folder


@pytest.mark.parametrize("part", save_with_peft.PARTS)
@pytest.mark.parametrize("family", save_with_peft.SIZES)
def test_reads_what_peft_merges(saved, family, part):
    base = Base(save_with_peft.EXPERTS, *save_with_peft.SIZES[family], family, layers=1)
    loaded = Loaded(base, saved / f"{family}-{part}")
    loaded.assert_deltas(torch.load(saved / f"{family}-{part}.pt"))
    assert not loaded.findings.warnings
