"""Tests of real SGLang engines on the CPU. They share the toys of the vLLM tests."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "engine"))
