"""The toy tasks. The base learns to repeat a word, and each adapter to respell it."""

import copy
import random
import string
from collections.abc import Callable

import torch
from peft import LoraConfig, get_peft_model
from tqdm import tqdm

from moelora_plugin.demo.toy_model import SEPARATOR, encode

WORD_LENGTH = 7
STEPS = 200
_BATCH = 32

Task = Callable[[str], str]

_LEET = str.maketrans("aeiost", "431057")
# Name, task and LoRA rank.
ADAPTERS: list[tuple[str, Task, int]] = [
    ("shout", str.upper, 16),
    ("leet", lambda word: word.translate(_LEET), 8),
]


def train_base(model: torch.nn.Module, progress: tqdm) -> None:
    # It must know every character that an adapter will write: adapters leave the head alone.
    _train(model, str, string.ascii_letters + string.digits, 5e-3, progress)


def train_adapter(base: torch.nn.Module, task: Task, rank: int, progress: tqdm) -> torch.nn.Module:
    config = LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=[],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = get_peft_model(copy.deepcopy(base), config)
    _train(model, task, string.ascii_lowercase, 2e-2, progress)
    return model


def _train(model: torch.nn.Module, task: Task, alphabet: str, rate: float, progress: tqdm) -> None:
    letters = random.Random(0)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=STEPS)
    for _ in range(STEPS):
        words = ["".join(letters.choices(alphabet, k=WORD_LENGTH)) for _ in range(_BATCH)]
        tokens = torch.tensor([encode(word + SEPARATOR + task(word)) for word in words])
        logits = model(input_ids=tokens[:, :-1]).logits[:, WORD_LENGTH:]
        # Smoothing keeps the logits small, where float16 is precise.
        loss = torch.nn.functional.cross_entropy(
            logits.transpose(1, 2), tokens[:, -WORD_LENGTH:], label_smoothing=0.1
        )
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        progress.update()
    model.eval()
