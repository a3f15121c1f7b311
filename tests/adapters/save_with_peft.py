"""Saves fused adapters with whichever PEFT is first on the path, and what PEFT merges for each.

python save_with_peft.py FOLDER
"""

import itertools
import sys
import warnings
from pathlib import Path

import torch

EXPERTS = 4
# family -> (hidden, width). Sizes that make a projection square leave only the version to go by.
SIZES = {
    "qwen3_moe": (24, 10),
    "mixtral": (20, 10),
    "gpt_oss": (12, 12),
    "gpt_oss_unflagged": (12, 12),  # as in transformers 4
    "llama4_text": (20, 10),
    "nemotron_h": (24, 10),
}
PARTS = ("both", "first", "down")
_TRANSPOSED = ("gpt_oss", "llama4")


def make_model(family):
    """Parameters as transformers stores them, with none of the code around."""
    (hidden, width), gated = SIZES[family], family != "nemotron_h"
    experts = torch.nn.Module()
    first = "gate_up_proj" if gated else "up_proj"
    for name, size in ((first, ((1 + gated) * width, hidden)), ("down_proj", (hidden, width))):
        size = size[::-1] if family.startswith(_TRANSPOSED) else size
        experts.register_parameter(name, torch.nn.Parameter(torch.zeros(EXPERTS, *size)))
    if family == "gpt_oss":
        experts.is_transposed = True
    model = experts
    for name in ("experts", "mlp", "0", "layers", "model"):
        model = torch.nn.ModuleDict({name: model})
    return model, experts, first


def merged_deltas(family, experts):
    deltas = {}
    for name, weight in experts.named_parameters():
        weight = weight.data.mT if family.startswith(_TRANSPOSED) else weight.data
        parts = {name.removesuffix("_proj"): weight}
        if name == "gate_up_proj":
            halves = (
                (weight[:, ::2], weight[:, 1::2]) if "gpt_oss" in family else weight.chunk(2, 1)
            )
            parts = dict(zip(("gate", "up"), halves, strict=True))
        for part, stack in parts.items():
            deltas |= {(0, e, part): one.double() for e, one in enumerate(stack) if one.any()}
    return deltas


def main(folder):
    import transformers

    # PEFT 0.17 imports this. On the class, since transformers swaps its module object.
    type(transformers).HybridCache = object
    import peft

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    for family, part in itertools.product(SIZES, PARTS):
        model, experts, first = make_model(family)
        names = {"both": ["down_proj", first], "first": [first], "down": ["down_proj"]}[part]
        config = peft.LoraConfig(
            r=3,
            lora_alpha=5,
            target_modules=[],
            target_parameters=[f"experts.{name}" for name in names],
            rank_pattern={"experts.down_proj": 2},
            alpha_pattern={first: 7},
            init_lora_weights=False,
        )
        adapted = peft.get_peft_model(model, config)
        adapted.save_pretrained(folder / f"{family}-{part}", save_embedding_layers=False)
        adapted.merge_and_unload()
        torch.save(merged_deltas(family, experts), folder / f"{family}-{part}.pt")
    print(peft.__version__)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
