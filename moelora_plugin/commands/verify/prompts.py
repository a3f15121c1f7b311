"""The text that `verify` scores."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moelora_plugin.errors import SetupError
from moelora_plugin.terminal import cause

Prompt = str | list[dict[str, Any]]  # text, or the messages of a chat

MAX_PROMPT_TOKENS = 512
MAX_TOKENS = 8192
MIN_TOKENS = 16  # with fewer, one token's rounding decides the verdict

DEFAULT_PROMPTS: Sequence[Prompt] = (
    "The capital of France is Paris, a city that grew up on both banks of the Seine.",
    "Question: A train covers 180 km in 2 hours. How fast is it? Answer: 90 km per hour.",
    "def mean(values):\n    return sum(values) / len(values)\n\nprint(mean([1, 2, 3]))",
    "Dear customer, we are sorry that your order arrived late. A refund is on its way.",
    "SELECT name, COUNT(*) FROM orders GROUP BY name ORDER BY 2 DESC LIMIT 10;",
    "Am Morgen lag Nebel über dem Fluss, und die ersten Boote fuhren langsam hinaus.",
    "The patient had a mild fever for three days, and was told to rest and drink water.",
    "Once upon a time, a fox who lived at the edge of the forest found a silver key.",
)


def _record(line: str, place: str) -> Prompt:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    match record:
        case str(text) | {"text": str(text)}:
            return text
        case {"messages": [dict(), *_] as messages}:
            return list(messages)
        case {"prompt": str(prompt), "completion": str(completion)}:
            return prompt + completion
        case {"prompt": str(prompt)} if "completion" not in record:
            return prompt
    raise SetupError(
        f'{place} is no prompt. Write one JSON object a line, with "text", "messages", or '
        '"prompt" and "completion".'
    )


def read_prompts(path: Path) -> list[Prompt]:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))  # UTF-8 or UTF-16, with or without a BOM
    except OSError as error:
        raise SetupError(
            f"{str(path)!r} cannot be read ({error.strerror}). Give --prompts a text file."
        ) from error
    except UnicodeError as error:
        raise SetupError(f"{str(path)!r} is not Unicode text. Save it as UTF-8.") from error
    lines = {n: line for n, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()}
    if not lines:
        raise SetupError(f"{str(path)!r} is empty. Write one prompt on each line.")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return list(lines.values())
    return [_record(line, f"Line {number} of {str(path)!r}") for number, line in lines.items()]


def _encode(prompt: Prompt, tokenizer: Any) -> list[int]:
    try:
        if isinstance(prompt, str):
            return tokenizer.encode(prompt)
        return tokenizer.apply_chat_template(prompt, return_dict=False)
    except Exception as error:  # a chat template raises whatever its author chose
        raise SetupError(
            f'The tokenizer refuses a prompt ({cause(error)}). Give plain text, or "text" fields.'
        ) from error


def tokenize(
    prompts: Sequence[Prompt], tokenizer: Any, longest: int
) -> tuple[list[list[int]], list[str]]:
    """The sequences to score, and warnings about any text that is left out."""
    sequences: list[list[int]] = []
    longest, scored, cut = min(longest, MAX_PROMPT_TOKENS), 0, 0
    for prompt in prompts:
        if scored >= MAX_TOKENS:
            break
        if len(tokens := _encode(prompt, tokenizer)) > 1:  # the first token has no score
            sequences.append(tokens[:longest])
            scored, cut = scored + len(sequences[-1]) - 1, cut + (len(tokens) > longest)
    if scored < MIN_TOKENS:
        raise SetupError(
            f"The prompts give {scored} tokens to score, and {MIN_TOKENS} are needed. "
            "Give --prompts more text, and --model a model with its tokenizer."
        )
    warnings = [f"{cut} prompts were cut to their first {longest} tokens."] if cut else []
    if len(sequences) < len(prompts):
        warnings.append(
            f"{len(sequences)} of {len(prompts)} prompts were scored. Those of one token, and "
            f"those after the first {MAX_TOKENS} tokens, are left out."
        )
    return sequences, warnings
