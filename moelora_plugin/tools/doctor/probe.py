"""Patches vLLM as a start does, and writes the refusal, if there is one, to the file named."""

import importlib
import sys
from pathlib import Path

from moelora_plugin.entry import apply_patches
from moelora_plugin.errors import SetupError


def _refusal() -> str:
    # First, so that a vLLM that cannot be imported does not pass for one with no seams.
    importlib.import_module("vllm.config")
    try:
        apply_patches("vllm")
    except SetupError as error:
        return str(error)
    return ""


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(_refusal(), "utf-8")
