"""Fused adapters that real releases of PEFT wrote, against what the same release merges."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import save_with_peft
import torch
from packaging.version import Version
from reading_back import Loaded
from trainers import Base

from moelora_plugin.errors import AdapterError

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
@pytest.mark.slow
def test_reads_what_peft_merges(saved, family, part):
    sizes, folder = save_with_peft.SIZES[family], saved / f"{family}-{part}"
    base = Base(save_with_peft.EXPERTS, *sizes, family.removesuffix("_unflagged"), layers=1)
    fields = json.loads((folder / "adapter_config.json").read_text())
    version = Version(fields.get("peft_version", "0.17"))
    if (base.family, part) == ("gpt_oss", "down") and version >= Version("0.19"):
        # The same config and shapes, in either orientation.
        with pytest.raises(AdapterError, match=r"either way round.*moelora_orientation"):
            Loaded(base, folder)
        is_swapped = (version == Version("0.19")) == (family == "gpt_oss")
        fields["moelora_orientation"] = "swapped" if is_swapped else "straight"
        (folder / "adapter_config.json").write_text(json.dumps(fields))
    Loaded(base, folder).assert_deltas(torch.load(saved / f"{family}-{part}.pt"))
