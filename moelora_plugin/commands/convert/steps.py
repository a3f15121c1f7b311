"""A conversion from start to end: read, write, read back, rename."""

from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from moelora_plugin.adapters.canonical import LinearFactors
from moelora_plugin.adapters.loading import Adapter, read_adapter
from moelora_plugin.adapters.storage.files import SavedAdapter, locate, read_saved
from moelora_plugin.commands.config_model import ConfigModel
from moelora_plugin.commands.convert import fused, per_expert
from moelora_plugin.commands.convert.destination import staged
from moelora_plugin.commands.convert.initial import read_against_base
from moelora_plugin.commands.convert.peft_file import PeftFile
from moelora_plugin.commands.inputs import find_model


def convert(
    name: str, output: Path, layout: str, given_model: str | None, initial: str | None = None
) -> list[str]:
    """Returns the warnings."""
    source = locate(name)
    saved = read_saved(source)
    with staged(output, source) as folder:
        model = find_model(given_model, saved.fields)
        if initial is None:
            adapter = read_adapter(saved.fields, saved.tensors, model)
        else:
            adapter = read_against_base(saved, read_saved(locate(initial)), model)
        writer, file = fused if layout == "fused" else per_expert, PeftFile()
        with tqdm(
            total=len(adapter.experts) + 1, desc="Converting", leave=False, disable=None
        ) as bar:
            for layer, factors in adapter.experts.items():
                writer.write_experts(file, layer, factors, model)
                bar.update()
            for layer, pair in adapter.linears.items():
                if pair.rank:
                    writer.write_linears(file, layer, pair, model)
                if not _follows_embedding(pair, adapter, model):
                    file.add_extras(writer.saved_name(layer, model), pair)
            _carry_whole_weights(file, adapter, model)
            bar.set_description("Writing")
            file.save(folder, _carried_fields(saved, model))
            written = read_saved(folder)  # nothing appears that the loader would refuse
            read_adapter(written.fields, written.tensors, model)
    left_out = [f"The model never runs {adapter.excluded!r}, so they were not written."]
    return adapter.findings.warnings + (left_out if adapter.excluded else [])


def _carry_whole_weights(file: PeftFile, adapter: Adapter, model: ConfigModel) -> None:
    for name, weight in adapter.heads.items():
        module, leaf = name.split(".")
        file.add_whole(module, leaf, weight)
    for (saved_name, leaf), tensor in adapter.copies.items():
        pair = adapter.linears.get(name := model.own_name(saved_name))
        if pair and leaf in pair.extras.kinds and pair.extras.tokens is None:
            continue  # the trained one hides it
        wrapper = ".token_adapter" if pair and pair.extras.tokens is not None else ""
        wrapper += ".base_layer" if pair and (pair.rank or wrapper) else ""
        file.add_tensor(f"{name}{wrapper}.{leaf}", tensor)


def _follows_embedding(pair: LinearFactors, adapter: Adapter, model: ConfigModel) -> bool:
    """PEFT gives a tied head the embedding's trained rows by itself."""
    ours = pair.extras
    if pair.is_embedding or not model.is_tied or ours.tokens is None or len(ours.kinds) > 1:
        return False
    others = (one.extras.tokens for one in adapter.linears.values() if one.is_embedding)
    return any(one is not None and torch.equal(one, ours.tokens) for one in others)


def _carried_fields(saved: SavedAdapter, model: ConfigModel) -> dict[str, Any]:
    return {
        "base_model_name_or_path": saved.fields.get("base_model_name_or_path") or model.source,
        "revision": saved.fields.get("revision"),
        "task_type": saved.fields.get("task_type"),
    }
