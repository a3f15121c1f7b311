"""Adapters that have trained every norm, through real SGLang against PEFT."""

import copy
import re
from types import SimpleNamespace

import pytest
import torch
from parity import Toy, assert_matches_peft
from peft import LoraConfig, get_peft_model
from sglang_engine import start

IN_TRITON = {
    "attention_backend": "triton",
    "variables": {"TEST_TORCH_ATTENTION": "1", "TRITON_INTERPRET": "1"},
}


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
