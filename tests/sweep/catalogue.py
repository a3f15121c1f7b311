"""families.yaml: how to make a tiny model of each family, and how each device runs it."""

from pathlib import Path

import msgspec
import yaml

from moelora_plugin.compat.sweep_result import Method

_FOR_VLLM = ("also", "engine", "lora_targets", "note", "stand_ins")


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    architecture: str
    model_type: str
    # Whether transformers has the model. If not, the checkpoint comes from vLLM's parameters.
    transformers: bool = True
    also: list[str] = []  # architectures with the same language model, which do not run
    config: dict = {}  # of the language model
    outer: dict = {}  # of the multimodal model around it
    saved: dict = {}  # what real checkpoints have in config.json, and transformers does not write
    renames: dict[str, str] = {}  # to the names of real checkpoints. Equal names are stacked
    transposed: str = ""  # a pattern for weights that real checkpoints hold transposed
    lora_targets: list[str] | None = None
    engine: dict = {}
    variables: dict[str, str] = {}
    note: str = ""
    method: Method = "whole"
    stand_ins: str = ""  # a function of stand_ins.py


def _read():
    return yaml.safe_load(Path(__file__).with_name("families.yaml").read_text())


def recipes(device, host="vllm"):
    """By key. The GPU has only those with a `gpu` entry, and SGLang those with `sglang`."""
    place = device if host == "vllm" else host
    found = {}
    for key, entry in _read()["families"].items():
        own = {one: entry.pop(one, None) for one in ("cpu", "gpu", "sglang")}[place]
        if own is None and place != "cpu":
            continue
        for field in () if host == "vllm" else _FOR_VLLM:
            entry.pop(field, None)
        for field, value in (own or {}).items():
            if isinstance(value, dict):
                value = entry.get(field, {}) | value
            elif field == "note" and "note" in entry:
                value = f"{entry['note']}. {value}"
            entry[field] = value
        found[key] = msgspec.convert({"model_type": key} | entry, Recipe)
    return found


def without_a_row():
    """The architectures that look as if they may have experts, and are no family of their own."""
    return {name for names in _read()["no_row"].values() for name in names.split()}
