"""A fused gate_up on Inkling's dense MLP, whose rows vLLM keeps interleaved."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.slow


def fuse(apart, folder, leaf, is_interleaved, **fields):
    tensors = load_file(apart / "adapter_model.safetensors")
    (block,) = {key.rsplit(".", 3)[0] for key in tensors}
    a, b = (
        [tensors[f"{block}.{one}_proj.lora_{factor}.weight"] for one in ("gate", "up")]
        for factor in "AB"
    )
    rows = torch.block_diag(*b)
    rows = torch.stack(rows.chunk(2), 1).flatten(0, 1) if is_interleaved else rows
    fused = {f"{block}.{leaf}.lora_A.weight": torch.cat(a), f"{block}.{leaf}.lora_B.weight": rows}
    folder.mkdir()
    save_file(fused, folder / "adapter_model.safetensors")
    config = json.loads((apart / "adapter_config.json").read_text())
    config |= {name: 2 * config[name] for name in ("r", "lora_alpha")}
    config |= {"target_modules": [leaf], **fields}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def check(folder):
    import on_vllm
    from catalogue import recipes
    from from_transformers import FromTransformers
    from judging import judge, mixed

    from moelora_plugin.errors import AdapterError

    recipe = recipes("cpu")["inkling_mm_model"]
    os.environ.update(recipe.variables)
    on_vllm.prepare(recipe, "cpu")
    source, apart, merged = FromTransformers(recipe, folder), folder / "apart", folder / "merged"
    targets = source.targets()
    source.write(targets["mlp.gate_proj"] + targets["mlp.up_proj"], apart, merged)
    files = [
        fuse(apart, folder / rows, "gate_up_proj", rows == "interleaved", moelora_gate_up_rows=rows)
        for rows in ("gate_first", "interleaved")
    ]
    files.append(fuse(apart, folder / "as in the checkpoint", "w13_dn", True))

    engine = on_vllm.Engine(recipe, "cpu", source.base, **on_vllm.lora_options(recipe))
    with pytest.raises(AdapterError, match="moelora_gate_up_rows"):
        engine.add(fuse(apart, folder / "undeclared", "gate_up_proj", False))
    base, served = engine.logprobs(), [engine.logprobs(engine.add(one)) for one in files]
    engine.stop()
    expected = mixed(on_vllm.Engine(recipe, "cpu", merged).logprobs(), base, "cpu")
    verdicts = [judge(one, expected, base, None, "cpu") for one in served]
    print(*verdicts, sep="\n")
    assert {one.outcome for one in verdicts} == {"right"}


def test_either_order_is_served_once_the_file_settles_it(tmp_path):
    """In a process of its own, which the stand-ins change for good."""
    from sweep import variables

    subprocess.run(
        [sys.executable, __file__, tmp_path], env=os.environ | variables("cpu"), check=True
    )


if __name__ == "__main__":
    check(Path(sys.argv[1]))
