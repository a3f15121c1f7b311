"""Adapters for the commands' tests, and references that share no code with moelora."""

import copy
import json
import re
import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file, save_file
from tool_models import EXPERTS, HIDDEN, WIDTH

PREFIX = "base_model.model."
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def load(folder):
    return json.loads((folder / CONFIG).read_text()), load_file(folder / WEIGHTS)


def save(folder, fields, tensors):
    folder.mkdir(exist_ok=True)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA"} | fields))
    save_file({key: one.contiguous().clone() for key, one in tensors.items()}, folder / WEIGHTS)
    return folder


def expert_modules(model):
    return {name: one for name, one in model.named_modules() if name.endswith(".experts")}


def expert_parameters(model):
    first = next(iter(expert_modules(model).values()))
    return [f"experts.{name}" for name, one in first.named_parameters() if one.ndim == 3]


def peft_adapter(model, folder, **settings):
    """Saved by PEFT, on the fused experts unless `settings` differ. Returns PEFT's model."""
    torch.manual_seed(1)
    plain = {"r": 4, "lora_alpha": 6, "target_modules": []}
    config = LoraConfig(**plain | {"target_parameters": expert_parameters(model)} | settings)
    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(copy.deepcopy(model), config)
        for name, weight in adapted.named_parameters():
            if ".lora_" in name:
                torch.nn.init.normal_(weight, std=0.15)
        adapted.save_pretrained(folder)
    return adapted.eval()


def load_with_peft(model, folder):
    with warnings.catch_warnings(record=True, action="always") as caught:
        adapted = PeftModel.from_pretrained(copy.deepcopy(model), folder)
    assert not [
        str(one.message) for one in caught if re.search("issing|nexpected", str(one.message))
    ]
    return adapted.eval()


def regroup(folder, marked=True):
    """Packs a fused file's B as Unsloth once did."""
    fields, tensors = load(folder)
    for key, b in tensors.items():
        if ".experts." in key and "lora_B" in key:
            tensors[key] = b.unflatten(1, (-1, EXPERTS)).transpose(1, 2).flatten(1)
    save(folder, fields | ({"lora_B_layout": "grouped_by_expert"} if marked else {}), tensors)


def _pair(name, rank, projection, dtype):
    inputs, outputs = (WIDTH, HIDDEN) if projection == "down_proj" else (HIDDEN, WIDTH)
    return {
        f"{PREFIX}{name}.lora_A.weight": (0.2 * torch.randn(rank, inputs)).to(dtype),
        f"{PREFIX}{name}.lora_B.weight": (0.2 * torch.randn(outputs, rank)).to(dtype),
    }


def uneven_adapter(model, folder, dtype=torch.float32):
    """Per expert: uneven ranks and scales, no expert 2, and only up in the last layer."""
    torch.manual_seed(2)
    tensors, ranks, alphas = {}, {}, {}
    *layers, last = expert_modules(model)
    gate = ["gate_proj"] if "experts.gate_up_proj" in expert_parameters(model) else []
    for layer in (*layers, last):
        for index, projection in enumerate(
            ["up_proj", *([] if layer == last else ["down_proj", *gate])]
        ):
            for expert in (0, 1, 3):
                name = f"{layer}.{expert}.{projection}"
                ranks[name], alphas[name] = 1 + (expert + index) % 3, 3 + expert + 2 * index
                tensors |= _pair(name, ranks[name], projection, dtype)
    fields = {"r": 2, "lora_alpha": 2, "rank_pattern": ranks, "alpha_pattern": alphas}
    return save(folder, fields, tensors)


def shared_outer_adapter(model, folder, twin):
    """As Tinker saves it. `twin` gets the same change, per expert."""
    torch.manual_seed(3)
    stacked, single = {}, {}
    for layer in expert_modules(model):
        for short, projection in (("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")):
            pairs = [[*_pair("", 2, projection, torch.float32).values()] for _ in range(EXPERTS)]
            for side, matrices in zip("AB", zip(*pairs, strict=True), strict=True):
                stack = torch.stack(matrices[:1] if (side == "B") == (short == "w2") else matrices)
                stacked[f"{PREFIX}{layer}.{short}.lora_{side}.weight"] = stack
                for expert, matrix in enumerate(stack.expand(EXPERTS, -1, -1)):
                    single[f"{PREFIX}{layer}.{expert}.{projection}.lora_{side}.weight"] = matrix
    save(twin, {"r": 2, "lora_alpha": 5}, single)
    return save(folder, {"r": 2, "lora_alpha": 5}, stacked)


def _weight(model, name):
    """A view, as [out, in], of the weight that transformers 4 calls `name`."""
    family = model.config.model_type
    if family == "mixtral":
        name = name.replace("block_sparse_moe", "mlp")
    name = name.replace("block_sparse_moe.gate", "block_sparse_moe.router")
    if not (match := re.fullmatch(r"(.+\.experts)\.(\d+)\.(\w+)", name)):
        return model.get_submodule(name).weight.data
    experts, is_gate = model.get_submodule(match[1]), match[3] in ("gate_proj", "w1")
    is_down = match[3] in ("down_proj", "w2")
    stack = "down_proj" if is_down else "up_proj" if family == "nemotron_h" else "gate_up_proj"
    weight = getattr(experts, stack).data[int(match[2])]
    weight = weight.T if family in ("gpt_oss", "llama4_text") else weight
    if stack != "gate_up_proj":
        return weight
    if family == "gpt_oss":
        return weight[0::2] if is_gate else weight[1::2]
    return weight[:WIDTH] if is_gate else weight[WIDTH:]


def merged_by_hand(model, folder):
    """A copy of `model` with the per-expert adapter in `folder`."""
    model, (fields, tensors) = copy.deepcopy(model), load(folder)
    alphas, ranks = fields.get("alpha_pattern", {}), fields.get("rank_pattern", {})
    for key, a in tensors.items():
        if match := re.fullmatch(rf"{PREFIX}(.+)\.lora_(A\.weight|embedding_A)", key):
            name, b = match[1], tensors[key.replace("_A", "_B")]
            assert len(a) == ranks.get(get_pattern_key(ranks, name), fields["r"])
            alpha = alphas.get(get_pattern_key(alphas, name), fields["lora_alpha"])
            change = alpha / len(a) * b.float() @ a.float()
            _weight(model, name).add_(change.T if "embedding" in match[2] else change)
    return model


def everything_adapter(model, folder):
    """Experts, router, shared experts, attention and lm_head, with rsLoRA and a pattern."""
    block = next(iter(expert_modules(model))).removesuffix(".experts")
    routers = [name for name in ("gate", "router") if hasattr(model.get_submodule(block), name)]
    linear = [name for name, one in model.named_modules() if type(one) is torch.nn.Linear]
    return peft_adapter(
        model,
        folder,
        target_modules=[name for name in linear if "visual" not in name],
        target_parameters=[*expert_parameters(model), f"{block}.{routers[0]}.weight"],
        use_rslora=True,
        lora_alpha=2,
        rank_pattern={"experts.down_proj": 3},
        alpha_pattern={f"{routers[0]}.weight": 5},
    )
