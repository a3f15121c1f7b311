"""One fixed batch, and what its logprobs say of a target."""

import functools
import random
from dataclasses import dataclass

import torch

from moelora_plugin.compat.sweep_result import Target

VOCABULARY = 64
# The largest distance that is right, and the least effect that tells right from dropped.
# Rounding to bfloat16 alone gives distances of 0.02 to 0.06, where effects are 0.7 to 2.7.
LIMITS = {"cpu": (0.001, 0.02), "gpu": (0.12, 0.04)}
# The prompts' lengths, and the new tokens of each. bfloat16 needs more positions to judge by.
_SIZES = {"cpu": ((4, 7, 5, 19), 3), "gpu": ((7, 19, 12, 29, 9, 17), 5)}


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    forced: list[int]  # one token over and over, so that all engines score the same text
    is_adapted: bool

    @property
    def tokens(self):
        return self.prompt + self.forced[1:]


@functools.cache
def batch(device):
    rng, (lengths, new_tokens) = random.Random(0), _SIZES[device]
    tokens = range(8, VOCABULARY - 8)
    return [
        Request(rng.choices(tokens, k=length), [rng.choice(tokens)] * new_tokens, index % 2 == 1)
        for index, length in enumerate(lengths)
    ]


def distance(ours, theirs, device):
    """float32: the largest difference. bfloat16 flips a router's choice at a few positions, so
    there: the median position's RMS, in the worst of prefill or decoding, adapted or not."""
    gaps = [one - other[-len(one) :] for one, other in zip(ours, theirs, strict=True)]
    if not all(gap.isfinite().all() for gap in gaps):
        return 1e9
    if device == "cpu":
        return max(gap.abs().max().item() for gap in gaps)
    groups = {}
    for request, gap in zip(batch(device), gaps, strict=True):
        sizes, decoded = gap.square().mean(-1).sqrt(), len(request.forced) - 1
        groups.setdefault((request.is_adapted, "prefill"), []).append(sizes[:-decoded])
        groups.setdefault((request.is_adapted, "decode"), []).append(sizes[-decoded:])
    return max(torch.cat(sizes).median().item() for sizes in groups.values())


def mixed(merged, base, device):
    """What the batch must give, as only some of its requests have the adapter."""
    rows = zip(batch(device), merged, base, strict=True)
    return [m if one.is_adapted else b for one, m, b in rows]


def judge(served, expected, base, peft, device):
    tolerance, least_effect = LIMITS[device]
    expected = [table[-len(one) :] for one, table in zip(served, expected, strict=True)]
    figures = {
        "distance": distance(served, expected, device),
        "from_peft": peft and distance(served, peft, device),
        "effect": distance(expected, base, device),
    }
    if max(figures["distance"], figures["from_peft"] or 0) > tolerance:
        outcome = "wrong"
    else:
        # A dropped target would be as far from the merged checkpoint as that is from the base.
        is_seen = figures["effect"] >= max(least_effect, 3 * figures["distance"])
        outcome = "right" if is_seen else "no effect"
    return Target(outcome, **{k: float(f"{v:.2g}") for k, v in figures.items() if v is not None})
