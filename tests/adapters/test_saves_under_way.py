"""A read gives one whole save or a refusal, whatever its writer and its storage do meanwhile."""

import json
import mmap
import os
import shutil
import threading
import time

import pytest
import torch
from hanging import hanging
from safetensors.torch import save
from trainers import Base, trained_by

from moelora_plugin.adapters import cpu_memory
from moelora_plugin.adapters.storage import files, private_copy, timeouts, unfinished_saves
from moelora_plugin.adapters.storage.files import copy_for_serving, read_saved
from moelora_plugin.errors import AdapterError

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
_, SAVED = trained_by("peft_per_expert", Base())
OLD, NEW = SAVED.tensors, {key: -tensor for key, tensor in SAVED.tensors.items()}
NEW_BYTES = save(NEW)
HALF = len(NEW_BYTES) * 3 // 4  # the header takes much of so small a file


@pytest.fixture
def folder(tmp_path):
    return SAVED.write(tmp_path / "adapter")


def assert_holds(saved, tensors):
    torch.testing.assert_close(saved.tensors, tensors, rtol=0, atol=0)


def write_at(path, start, end=None):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(NEW_BYTES[start:end])


def test_what_was_read_outlasts_its_file(folder):
    saved = read_saved(folder)
    write_at(folder / WEIGHTS, 0)
    assert_holds(saved, OLD)
    os.truncate(folder / WEIGHTS, 0)
    assert_holds(saved, OLD)


@pytest.mark.parametrize("how", ["open", "mapped"])
def test_a_writer_that_pauses_half_way_is_seen(folder, how):
    file = (folder / WEIGHTS).open("r+b", buffering=0)
    if how == "mapped":
        with file:
            file = mmap.mmap(file.fileno(), 0)
    with file:
        file.write(NEW_BYTES[:HALF])
        with pytest.raises(AdapterError, match="is open for writing"):
            read_saved(folder)
        file.write(NEW_BYTES[HALF:])
    assert_holds(read_saved(folder), NEW)


def test_a_writer_that_closes_the_file_between_its_writes_is_awaited(folder):
    os.utime(folder / CONFIG)
    time.sleep(unfinished_saves.QUIET_SECONDS + 0.05)
    write_at(folder / WEIGHTS, 0, HALF)
    threading.Timer(0.3, write_at, (folder / WEIGHTS, HALF)).start()
    assert_holds(copy_for_serving(str(folder)).parse(), NEW)


def test_files_that_have_rested_are_read_at_once(folder, mocker):
    time.sleep(unfinished_saves.QUIET_SECONDS)
    pause = mocker.spy(unfinished_saves, "pause")
    assert_holds(copy_for_serving(str(folder)).parse(), OLD)
    assert not pause.called


def test_new_weights_that_are_still_under_a_temporary_name(folder):
    with (folder / ".tmpAb3xYz").open("wb"), pytest.raises(AdapterError, match="open for writing"):
        read_saved(folder)


@pytest.mark.parametrize("change", ["overwritten", "cut", "replaced"])
def test_a_change_in_the_middle_of_the_copy(folder, mocker, change):
    path, changes, read = folder / WEIGHTS, [change], os.preadv
    status = path.stat()

    def read_while_it_changes(descriptor, buffers, offset):
        if offset < HALF or not changes:
            return read(descriptor, buffers, offset)
        time.sleep(0.02)  # a tick of the file system's clock
        if changes.pop() == "overwritten":
            write_at(path, 0)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # as `cp -p` may
            return read(descriptor, buffers, offset)
        os.truncate(path, 0) if change == "cut" else path.unlink()
        count = read(descriptor, buffers, offset)
        path.write_bytes(NEW_BYTES)
        return count

    mocker.patch.multiple(private_copy, PIECE_BYTES=512, _MAX_THREADS=1)
    mocker.patch.object(os, "preadv", read_while_it_changes)
    assert_holds(read_saved(folder), NEW)


@pytest.mark.parametrize("saves", range(1, files.TRIES + 1))
def test_a_save_during_the_read_never_pairs_one_config_with_other_weights(folder, mocker, saves):
    alphas = list(range(101, 101 + saves))

    def save_first(*arguments):
        if alphas:
            (folder / "next").write_text(json.dumps(SAVED.config | {"lora_alpha": alphas.pop(0)}))
            (folder / "next").replace(folder / CONFIG)
        return private_copy.copy_file(*arguments)

    mocker.patch.object(files, "copy_file", save_first)
    if saves == files.TRIES:
        with pytest.raises(AdapterError, match="kept changing"):
            read_saved(folder)
    assert read_saved(folder).fields["lora_alpha"] == 100 + saves


def test_a_pickle_that_holds_parts_of_two_saves(folder):
    path, contents = folder / "adapter_model.bin", []
    for tensors in (OLD, NEW):
        torch.save(tensors, path)
        contents.append(path.read_bytes())
    middle = len(contents[0]) // 2
    path.write_bytes(contents[1][:middle] + contents[0][middle:])
    with pytest.raises(AdapterError, match="checksum"):
        read_saved(path)


def test_the_digest_is_of_the_contents_and_of_all_of_them(folder, tmp_path, mocker):
    mocker.patch.object(private_copy, "PIECE_BYTES", 512)
    mocker.patch.object(unfinished_saves, "wait_until_quiet")
    other = shutil.copytree(folder, tmp_path / "elsewhere")

    def digest(path):
        return copy_for_serving(str(path)).digest()

    digests = [digest(folder)]
    mocker.patch.object(private_copy, "_MAX_THREADS", 1)
    assert digest(other) == digests[0]
    for start in (HALF, len(NEW_BYTES) - 4):
        write_at(other / WEIGHTS, start, start + 4)
        digests.append(digest(other))
    (other / CONFIG).write_text(json.dumps(SAVED.config | {"lora_alpha": 99}))
    assert len({*digests, digest(other)}) == 4


def test_a_file_that_host_memory_cannot_hold(folder, mocker):
    os.truncate(folder / WEIGHTS, 2**30)  # a hole: it takes no disk
    assert 0 < cpu_memory.available() <= cpu_memory.limit()
    mocker.patch.object(cpu_memory, "available", return_value=2**30)
    with pytest.raises(AdapterError, match="1,073,741,824 more bytes of CPU memory"):
        read_saved(folder)


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_a_read_that_hangs_times_out_and_leaves_few_threads(folder, monkeypatch, name):
    monkeypatch.setenv("MOELORA_READ_TIMEOUT", "0.02")
    with hanging(folder / name):
        for _ in range(timeouts.MOST_HUNG_READS):
            with pytest.raises(AdapterError, match=r"timed out.*MOELORA_READ_TIMEOUT"):
                copy_for_serving(str(folder))
        with pytest.raises(AdapterError, match="still hang"):
            copy_for_serving(str(folder))
    for thread in threading.enumerate():
        if thread.name == "moelora-copy":
            thread.join(10)
    monkeypatch.delenv("MOELORA_READ_TIMEOUT")
    assert_holds(copy_for_serving(str(folder)).parse(), OLD)


def test_slow_storage_is_not_taken_for_dead(folder, monkeypatch, mocker):
    read = os.preadv

    def read_slowly(descriptor, buffers, offset):
        time.sleep(0.05)
        return read(descriptor, [buffers[0][: len(NEW_BYTES) // 16]], offset)

    monkeypatch.setenv("MOELORA_READ_TIMEOUT", "0.5")
    mocker.patch.object(os, "preadv", read_slowly)
    assert_holds(copy_for_serving(str(folder)).parse(), OLD)
