"""Loads that race against a writer, which saves two versions of one adapter by turns."""

import copy
import random
import shutil
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import torch
from parity import matches
from safetensors.torch import load_file, save_file

from moelora_plugin.adapters.storage.unfinished_saves import QUIET_SECONDS_IF_PARTLY_NEW

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
_LONG_SECONDS = QUIET_SECONDS_IF_PARTLY_NEW + 0.2  # longer than a read waits for a save to end


def two_saves(toy, adapter):
    """Cases with one prompt, whose files differ only in their values."""
    model = copy.deepcopy(toy.model(adapter))
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if ".lora_" in name:
            weight.data.normal_(std=float(weight.data.std()))
    later = toy.adopt(f"later_{adapter}", SimpleNamespace(write=model.save_pretrained), model)
    first, second = toy.cases_of_one_prompt((adapter, later), 10).values()
    assert (first.reference.logprobs[9] - second.reference.logprobs[9]).abs().max() > 0.2
    return first, second


def cp(source, folder):
    subprocess.run(["cp", source, folder], check=True)


def overwrite(source, folder, pause=0.0):
    content = source.read_bytes()
    size = len(content) // 16 + 1
    with (folder / WEIGHTS).open("r+b", buffering=0) as file:
        for piece in range(16):
            file.write(content[piece * size :][:size])
            time.sleep(pause if piece == 7 else 0.002)


def overwrite_with_a_pause(source, folder):
    overwrite(source, folder, _LONG_SECONDS)


def with_save_file(source, folder):
    save_file(load_file(source), folder / WEIGHTS)


def with_torch_save(source, folder):
    torch.save(load_file(source), folder / "adapter_model.bin")


WRITERS = (cp, overwrite, overwrite_with_a_pause, with_save_file, with_torch_save)


def _race(server, saves, write, folder, loads):
    rng, outcomes, name = random.Random(folder.name), Counter(), folder.name
    sources = [Path(case.path, WEIGHTS) for case in saves]
    shutil.copytree(saves[0].path, folder)
    if write is with_torch_save:
        (folder / WEIGHTS).unlink()
        write(sources[0], folder)
    assert server.load(name, folder)[0] == 200

    def write_after(seconds, source):
        time.sleep(seconds)
        write(source, folder)

    with ThreadPoolExecutor(1) as writer:
        for turn in range(1, loads + 1):
            # After a rest the read starts at once, and the writer may meet it at any point.
            time.sleep(_LONG_SECONDS if turn % 2 else 0)
            writing = writer.submit(write_after, rng.uniform(0, 0.08), sources[turn % 2])
            time.sleep(rng.uniform(0, 0.04))
            status, text = server.replace(name, folder)
            writing.result()
            assert status == 200 or (status == 400 and "moelora refuses" in text), text
            answered, answer = server.complete(name, saves[0].prompt)
            if status != 200 and not server.replaces_in_place and server.is_gone(answered, answer):
                outcomes[write.__name__, "refused"] += 1
                continue
            assert answered == 200, answer
            whole = [matches(case, answer) for case in saves]
            assert any(whole), f"{name} serves neither save"
            served = "the new save" if whole[turn % 2] else "the old save"
            outcomes[write.__name__, served if status == 200 else "refused"] += 1
    assert server.unload(name)[0] == 200 or not server.replaces_in_place
    return outcomes


def race(server, saves, folder, loads):
    """Two adapters for each writer, all at once. Returns how often each outcome came."""
    writers = WRITERS * 2
    each = loads // len(writers)
    with ThreadPoolExecutor(len(writers)) as clients:
        races = [
            clients.submit(_race, server, saves, write, folder / f"raced-{n}", each)
            for n, write in enumerate(writers)
        ]
    return sum((one.result() for one in races), Counter())


def versions_in_responses(server, saves, bodies):
    """For each body, which of the saves its choices came from, while loads swap the two."""

    def replace_until(done):
        loads = 0
        while not done():
            assert server.load("swapped", saves[loads % 2].path, load_inplace=True)[0] == 200
            loads += 1

    def ask(body):
        status, answers = server.choices("swapped", **body)
        assert status == 200, answers
        return {tuple(matches(case, answer) for case in saves) for answer in answers}

    assert server.load("swapped", saves[1].path, load_inplace=True)[0] == 200
    with ThreadPoolExecutor(2) as clients:
        asked = [clients.submit(ask, body) for body in bodies]
        replace_until(lambda: all(one.done() for one in asked))
    assert server.unload("swapped")[0] == 200
    return [one.result() for one in asked]
