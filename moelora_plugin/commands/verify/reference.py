"""Load the base model into transformers, on the CPU, and score prompts with it."""

import os
from typing import Any

import torch
import transformers
from tqdm import tqdm

from moelora_plugin.commands.config_model import ConfigModel
from moelora_plugin.commands.scoring import next_token_logprobs
from moelora_plugin.errors import SetupError
from moelora_plugin.terminal import cause

_SHARE_OF_RAM = 0.7  # for the weights


def reference_dtype(model: ConfigModel) -> torch.dtype:
    """float32 if it fits: bfloat16 rounds small changes away as they are added to a weight."""
    room = _SHARE_OF_RAM * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    parameters = model.skeleton.num_parameters()
    for dtype in (torch.float32, torch.bfloat16):
        if parameters * dtype.itemsize <= room:
            return dtype
    raise SetupError(
        f"transformers needs about {2 * parameters / _SHARE_OF_RAM / 2**30:.0f} GiB of RAM for "
        "this model. Verify on a larger machine; `moelora inspect` needs no weights."
    )


def _load(loader: Any, what: str, model: ConfigModel, **options: Any) -> Any:
    try:
        return loader.from_pretrained(model.source, trust_remote_code=False, **options)
    except Exception as error:  # transformers and the Hub have many kinds
        raise SetupError(
            f"transformers cannot load the {what} of {model.source!r} ({cause(error)}). "
            "Give --model a whole checkpoint."
        ) from error


def load_tokenizer(model: ConfigModel) -> Any:
    return _load(transformers.AutoTokenizer, "tokenizer", model)


def load_model(model: ConfigModel, dtype: torch.dtype) -> Any:
    transformers.logging.disable_progress_bar()
    return _load(type(model.skeleton), "weights", model, dtype=dtype).eval()


def scores(loaded: Any, sequences: list[list[int]], progress: tqdm) -> torch.Tensor:
    found = []
    for tokens in sequences:
        found.append(next_token_logprobs(loaded, tokens)[range(len(tokens) - 1), tokens[1:]])
        progress.update()
    return torch.cat(found)
