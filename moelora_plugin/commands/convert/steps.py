"""A conversion from start to end: read, write, read back, rename."""

from pathlib import Path
from typing import Any

from tqdm import tqdm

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
                writer.write_linears(file, layer, pair, model)
            _carry_whole_weights(file, adapter, model)
            bar.set_description("Writing")
            file.save(folder, _carried_fields(saved, adapter, model))
            written = read_saved(folder)  # nothing appears that the loader would refuse
            read_adapter(written.fields, written.tensors, model)
    left_out = [f"The model never runs {adapter.excluded!r}, so they were not written."]
    return adapter.findings.warnings + (left_out if adapter.excluded else [])


def _carry_whole_weights(file: PeftFile, adapter: Adapter, model: ConfigModel) -> None:
    for name, weight in adapter.heads.items():
        file.add_tensor(name, weight)
    for saved_name, weight in adapter.embedding_copies.items():
        name = model.linear_layer(saved_name).name
        file.add_tensor(f"{name}{'.base_layer' if name in adapter.linears else ''}.weight", weight)


def _carried_fields(saved: SavedAdapter, adapter: Adapter, model: ConfigModel) -> dict[str, Any]:
    return {
        "base_model_name_or_path": saved.fields.get("base_model_name_or_path") or model.source,
        "revision": saved.fields.get("revision"),
        "task_type": saved.fields.get("task_type"),
        "modules_to_save": sorted({name.partition(".")[0] for name in adapter.heads}) or None,
    }
