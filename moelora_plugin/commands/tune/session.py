"""Tune one layer within a time, from where an earlier run stopped, and write the results."""

import importlib
import json
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from tqdm import tqdm

from moelora_plugin import atomic
from moelora_plugin.commands.tune.rigs import OwnGemmsRig
from moelora_plugin.commands.tune.search import Progress, Search
from moelora_plugin.terminal import printable
from moelora_plugin.tuning import store
from moelora_plugin.tuning.query import PlanQuery
from moelora_plugin.tuning.space import is_allowed, is_plausible


@dataclass(frozen=True)
class Outcome:
    path: Path
    host_folder: Path | None  # with the settings of vLLM's own GEMMs
    entries: dict[int, store.Entry]  # those of this run's batch sizes that it reached
    is_finished: bool
    wrong: list[str]


def _start_afresh(path: Path, error: Exception) -> dict:
    tqdm.write(
        printable(f"Warning: {str(path)!r} is damaged ({error}); it is replaced."), sys.stderr
    )
    return {}


def _read_progress(path: Path, query: PlanQuery, versions: dict[str, str]) -> dict[int, Progress]:
    if not path.exists():
        return {}
    try:
        saved = store.read_json(path)
        progress = msgspec.convert(saved.get("progress"), dict[int, Progress], str_keys=True)
        for state in progress.values():
            are_allowed = all(is_allowed(plan, query) for plan in state.plans)
            if not are_allowed or (state.host and not is_plausible(state.host)):
                raise store.DamagedFileError("a setting is out of range")
    except (store.DamagedFileError, msgspec.ValidationError) as error:
        return _start_afresh(path, error)
    # Another compiler makes other code, so what was tried says nothing about it.
    return progress if saved.get("versions") == versions else {}


def _read_entries(path: Path, query: PlanQuery) -> dict[int, store.Entry]:
    try:
        return store.read(path, query) if path.exists() else {}
    except store.DamagedFileError as error:
        return _start_afresh(path, error)


def make_rig(query: PlanQuery, device: torch.device, host: str = "vllm") -> Any:
    if host == "sglang":
        return OwnGemmsRig(query, device)
    return importlib.import_module("moelora_patches.vllm.drivers.tuning_rig").Rig(query, device)


def tune(
    rig: Any,
    query: PlanQuery,
    sizes: Sequence[int],
    seconds: float,
    folder: Path,
    versions: dict[str, str],
) -> Outcome:
    path = folder / store.relative_path(query)
    path.parent.mkdir(parents=True, exist_ok=True)
    progress_path = path.with_suffix(".progress")
    progress = _read_progress(progress_path, query, versions)

    def save() -> None:
        saved = {"format": store.FORMAT, "versions": versions, "progress": progress}
        atomic.write_text(progress_path, json.dumps(msgspec.to_builtins(saved)))

    search, unfinished, start = Search(rig, query, progress, save), list(sizes), time.monotonic()
    bar_format = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    with tqdm(total=seconds, desc=path.stem, bar_format=bar_format, disable=None) as bar:
        while unfinished and bar.n < seconds:
            # The least explored first, so that a short budget, or a second one, is shared fairly.
            tokens = min(unfinished, key=lambda n: len(progress[n].tried) if n in progress else 0)
            if not search.step(tokens):
                unfinished.remove(tokens)
            bar.set_postfix_str(f"{len(sizes) - len(unfinished)}/{len(sizes)} sizes done", False)
            bar.n = min(seconds, time.monotonic() - start)
            bar.refresh()

    entries = {tokens: search.result(tokens) for tokens in sizes if tokens in progress}
    host_folder = folder / "vllm" if rig.host_tile(1) else None
    store.write(path, _read_entries(path, query) | entries, versions)
    if host_folder:
        host_folder.mkdir(exist_ok=True)
        rig.write_host_tiles(host_folder, {tokens: progress[tokens].host for tokens in entries})
    wrong = [f"{setting} at {tokens} tokens" for tokens, setting in search.wrong]
    return Outcome(path, host_folder, entries, not unfinished, wrong)
