"""How the tests differ between releases of vLLM."""

import pytest

from moelora_patches.vllm.versions.release import since

GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def needs(first):
    return pytest.mark.skipif(not since(first), reason=f"needs vLLM {first} or later")


def workarounds(family):
    """Engine options without which an older release cannot serve the base toy."""
    if family == "glm4_moe" and not since("0.35"):  # in float16 it scales the wrong experts
        return {"dtype": "float32", "lora_dtype": "float16"}
    return {}
