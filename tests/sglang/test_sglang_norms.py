"""Adapters that have trained every norm, through real SGLang against PEFT."""

import copy
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from parity import Toy, assert_matches_peft
from peft import LoraConfig, get_peft_model
from sglang_engine import options_and_variables, start

IN_TRITON = {
    "attention_backend": "triton",
    "variables": {"TEST_TORCH_ATTENTION": "1", "TRITON_INTERPRET": "1"},
}
UNDOING = """
from sglang.srt.models import qwen3_moe

from moelora_patches.patching import Patches
from moelora_patches.sglang.layers.norms import follow_qk_norms

own, patches = qwen3_moe.apply_qk_norm, Patches()
follow_qk_norms(patches)
follow_qk_norms(patches)
assert qwen3_moe.apply_qk_norm.__wrapped__ is own
patches.undo()
assert qwen3_moe.apply_qk_norm is own
"""


def every_norm(toy, pattern="norm$"):
    base = copy.deepcopy(toy.model(None))
    names = [name for name, _ in base.named_modules() if re.search(pattern, name)]
    model = get_peft_model(base, LoraConfig(r=4, target_modules=["o_proj"], modules_to_save=names))
    torch.manual_seed(0)
    for key, weight in model.named_parameters():
        if "modules_to_save" in key:
            weight.data += torch.rand_like(weight) - 0.5
    return toy.adopt("every_norm", SimpleNamespace(write=model.save_pretrained), model.eval())


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3_moe-normed", {"tp_size": 2}), ("deepseek_v3-in_triton", IN_TRITON)],
)
def test_every_norm_in_a_mixed_batch(tmp_path, family, options):
    toy = Toy(family, tmp_path)
    names = every_norm(toy), "fused"
    paths = {name: toy.adapter_path(name) for name in names}
    with start(toy.path, tmp_path, lora_paths=paths, **options) as engine:
        assert_matches_peft(engine, [toy.case(name) for name in (None, *names)])


def test_the_patch_of_the_norms_by_head_is_made_once_and_can_be_undone(tmp_path):
    _, variables = options_and_variables("", tmp_path)
    subprocess.run([sys.executable, "-c", UNDOING], env=os.environ | variables, check=True)
