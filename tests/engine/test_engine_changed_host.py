"""A real start on a vLLM in which a patch target has been renamed."""

import json
import os

from changed_host import RENAMED, with_a_renamed_method
from launching import TIMEOUT_SECONDS, end, engine_options, launch, tail

START = """
import importlib, json, sys
from vllm import LLM
from moelora_patches.vllm.versions.release import present
from moelora_plugin import compat

module = compat.patch_module_for("vllm", compat.installed_version("vllm"))
targets = [t for t in present(importlib.import_module(module).TARGETS) if not t.is_source_only]

def symbols():
    return {one.path: vars(owner).get(name) for one in targets for owner, name in [one.locate()]}

before = symbols()
try:
    LLM(sys.argv[1], **json.loads(sys.argv[2]))
finally:
    print("changed:", [path for path, symbol in symbols().items() if symbol is not before[path]])
"""


def test_the_start_fails_with_the_symbols_name_and_nothing_is_patched(toys, tmp_path):
    host, log = with_a_renamed_method(tmp_path / "host"), tmp_path / "engine.log"
    path = os.pathsep.join(filter(None, [str(host), os.environ.get("PYTHONPATH")]))
    arguments = ["-c", START, toys("qwen3_moe").path, json.dumps(engine_options("torch"))]
    process = launch(arguments, "torch", log, {"PYTHONPATH": path})
    try:
        status = process.wait(TIMEOUT_SECONDS)
    finally:
        end(process)
    lines = tail(log).splitlines()
    assert status == 1 and "changed: []" in log.read_text().splitlines(), tail(log)
    (error,) = [line for line in lines if line.startswith("moelora_plugin.errors.SetupError")]
    assert f"{RENAMED} is missing" in error and "MOELORA=0" in error
