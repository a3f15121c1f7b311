"""Weights large enough for each layer to show in the output, and the targets among them."""

import re

import torch

RANK = 4
ALPHA = 8
_TOWERS = re.compile(r"vis(ual|ion)|audio|projector|resampler|mlp1|aligner|sam_model")


def is_language(name):
    return not _TOWERS.search(name)


def is_embedding(name):
    return bool(re.search(r"(embed|embed_tokens\w*|embeddings?|embedders\.\d+)\.weight$", name))


def draw(name, weight, inputs=None):
    if is_embedding(name) or "sink" in name:
        torch.nn.init.normal_(weight)
    elif ("norm" in name and not name.endswith("bias")) or (weight.ndim < 2 and "scale" in name):
        torch.nn.init.normal_(weight, mean=1, std=0.1)
    elif weight.ndim < 2 or name.endswith("bias"):
        torch.nn.init.normal_(weight, std=0.1)
    else:
        torch.nn.init.normal_(weight, std=(inputs or weight.shape[-1]) ** -0.5)


def draw_factors(a, b, embeds=False):
    """The change is about two thirds of the size of the weight."""
    torch.nn.init.normal_(a, std=1 if embeds else a.shape[1] ** -0.5)
    torch.nn.init.normal_(b, std=0.7 * RANK**0.5 / ALPHA)


def by_target(names):
    """A target is one kind of weight, in every layer and expert that has it."""
    targets = {}
    for name in names:
        kind = re.sub(r"^.*?layers\.\d+\.|^((model|language_model|llm|backbone)\.)+", "", name)
        targets.setdefault(re.sub(r"\.\d+(?=\.|$)|\.weight$", "", kind), []).append(name)
    return targets
