"""Loading takes time in proportion to the tensors, and memory for a copy and the result."""

import select
import subprocess
import sys
import time
from pathlib import Path

import pytest
from reading_back import Loaded
from trainers import Base, per_expert, train

from moelora_plugin.commands.bench import process_memory
from moelora_plugin.commands.bench.presets import Preset
from moelora_plugin.commands.bench.weights import checkpoint


def seconds_to_load(base, folder):
    # Uneven, so that the config names most modules: the worst case for matching patterns.
    per_expert(train(base, uneven=True)).write(folder)
    times = []
    for _ in range(3):
        start = time.process_time()
        Loaded(base, folder)
        times.append(time.process_time() - start)
    return min(times)


@pytest.mark.parametrize("larger", [Base(experts=640, layers=2), Base(experts=64, layers=20)])
def test_ten_times_the_tensors(tmp_path, larger):
    small = seconds_to_load(Base(experts=64, layers=2), tmp_path / "small")
    assert seconds_to_load(larger, tmp_path / "large") < 20 * small  # 100, were it quadratic


LOADER = """
import sys, torch
from pathlib import Path
from reading_back import Loaded
from trainers import Base
for line in sys.stdin:
    loaded = Loaded(Base(32, 2048, 768, layers=24), Path(line.strip()), torch.bfloat16)
    print(flush=True)
"""


def test_peak_memory(tmp_path):
    preset, here = Preset(32, 2, 2048, 768), Path(__file__).parent
    warm_up = checkpoint.write_adapter(tmp_path / "warm-up", preset, 1, 1)
    adapter = checkpoint.write_adapter(tmp_path / "adapter", preset, 24, 32)
    code = f"import sys; sys.path += [{str(here)!r}, {str(here.with_name('support'))!r}]\n{LOADER}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as loader:
        for one in (warm_up, adapter):
            before = process_memory.own_bytes(loader.pid)
            print(one.folder, file=loader.stdin, flush=True)
            peak = process_memory.peak_bytes(
                loader.pid, lambda seconds: bool(select.select([loader.stdout], [], [], seconds)[0])
            )
            assert loader.stdout.readline()
    print(f"peak: {(peak - before) / adapter.size:.2f} times the file")
    assert 1 < (peak - before) / adapter.size < 2.3
