"""Patches a host as a start does, and writes the refusal, if there is one, to the file named."""

import importlib
import sys
from pathlib import Path

from moelora_plugin.entry import apply_patches
from moelora_plugin.errors import SetupError

_FIRST_IMPORT = {"vllm": "vllm.config", "sglang": "sglang.srt.model_executor.model_runner"}


def _refusal(host: str) -> str:
    # First, so that a host that cannot be imported does not pass for one with no patch targets.
    importlib.import_module(_FIRST_IMPORT[host])
    try:
        apply_patches(host)
    except SetupError as error:
        return str(error)
    return ""


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(_refusal(sys.argv[1]), "utf-8")
