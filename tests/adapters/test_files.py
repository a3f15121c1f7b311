"""Files as they come, and files that are damaged."""

import functools
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reading_back import Loaded
from safetensors import SafetensorError
from safetensors.torch import load_file, save, save_file
from trainers import TRAINERS, Base, per_expert, train, trained_by

from moelora_plugin.adapters.storage import tensor_files
from moelora_plugin.adapters.storage.files import locate
from moelora_plugin.adapters.storage.private_copy import copy_file
from moelora_plugin.errors import AdapterError, AdapterNotFoundError

BASE = Base()
TRAINED, SAVED = trained_by("peft_per_expert", BASE)
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


@pytest.fixture
def folder(tmp_path):
    return SAVED.write(tmp_path / "mon adaptateur été [1]")


def assert_loads(path):
    Loaded(BASE, locate(str(path))).assert_deltas(TRAINED.deltas())


def shard(folder, suffix=".safetensors", index=True):
    (folder / WEIGHTS).unlink()
    keys, places = sorted(SAVED.tensors), {}
    for number in range(3):
        name = f"adapter_model-{number + 1:05}-of-00003{suffix}"
        part = {key: SAVED.tensors[key] for key in keys[number::3]}
        (save_file if suffix == ".safetensors" else torch.save)(part, folder / name)
        places |= dict.fromkeys(part, name)
    if index:
        (folder / f"adapter_model{suffix}.index.json").write_text(
            json.dumps({"weight_map": places})
        )
    return folder / name


@pytest.mark.parametrize("name", ["", WEIGHTS, CONFIG])
def test_the_folder_or_a_file_in_it(folder, name):
    assert_loads(folder / name)


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("suffix", [".safetensors", ".bin"])
def test_shards(folder, suffix, index):
    last = shard(folder, suffix, index)
    assert_loads(folder)
    assert_loads(last)
    last.unlink()
    with pytest.raises(AdapterError, match=r"00003-of-00003.*is missing"):
        assert_loads(folder)


def test_shards_beside_a_whole_file_are_ambiguous(folder):
    shard(folder)
    SAVED.write(folder)
    with pytest.raises(AdapterError, match="different saves"):
        assert_loads(folder)
    assert_loads(folder / WEIGHTS)


def test_an_index_stays_within_its_folder(folder):
    (folder / WEIGHTS).rename(folder.parent / WEIGHTS)
    places = dict.fromkeys(SAVED.tensors, f"../{WEIGHTS}")
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": places}))
    with pytest.raises(AdapterError, match="its own folder"):
        assert_loads(folder)


@pytest.mark.parametrize("is_zip", [True, False])
def test_bin(folder, is_zip):
    (folder / WEIGHTS).unlink()
    torch.save(SAVED.tensors, folder / "adapter_model.bin", _use_new_zipfile_serialization=is_zip)
    assert_loads(folder)


def test_a_bin_runs_no_code(folder):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    torch.save({"key": MakesFolder()}, folder / "adapter_model.bin")
    with pytest.raises(AdapterError, match="could run code"):
        assert_loads(folder / "adapter_model.bin")
    assert not (folder / "ran").exists()


def test_mixed_dtypes_after_an_unaligned_header(folder):
    trained = train(BASE, dtype=torch.float16)
    saved = per_expert(trained)
    saved.tensors = {k: v.float() if ".1." in k else v for k, v in saved.tensors.items()}
    raw = (saved.write(folder) / WEIGHTS).read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    (folder / WEIGHTS).write_bytes((end - 7).to_bytes(8, "little") + raw[8:end] + b" " + raw[end:])
    Loaded(BASE, folder).assert_deltas(trained.deltas())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_windows(folder, encoding):
    text = json.dumps(SAVED.config | {"notes": "née"}, indent=2, ensure_ascii=False)
    (folder / CONFIG).write_text(text, encoding, newline="\r\n")
    assert_loads(folder)


def test_a_hub_id_and_the_links_of_its_cache(folder, tmp_path):
    repository, commit = tmp_path / "hub" / "models--team--adapter", "0" * 40
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    for number, name in enumerate((WEIGHTS, CONFIG)):
        (snapshot / name).symlink_to((folder / name).rename(repository / f"blob{number}"))
    code = (
        "from moelora_plugin.adapters.storage.files import locate\n"
        "print(locate('team/adapter'))\n"
        "locate('team/other')"
    )
    variables = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True
    )
    assert_loads(Path(result.stdout.strip()))
    assert_loads(snapshot / WEIGHTS)
    assert "AdapterNotFoundError: 'team/other' is not a path here" in result.stderr


def test_no_adapter(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(AdapterNotFoundError, match=CONFIG):
            assert_loads(path)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (WEIGHTS, b"", "cannot be read"),
        (WEIGHTS, b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (WEIGHTS, save({}), "no LoRA weights"),
        (WEIGHTS, save({"a.lora_A.weight": torch.ones(2, dtype=torch.int8)}), "stored as I8"),
        (CONFIG, b"[]", "not a JSON object"),
        (CONFIG, b"[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_contents(folder, name, content, words):
    (folder / name).write_bytes(content)
    with pytest.raises(AdapterError, match=words):
        assert_loads(folder)


def test_a_pipe_in_place_of_a_file_does_not_block(folder):
    (folder / WEIGHTS).unlink()
    os.mkfifo(folder / WEIGHTS)
    with pytest.raises(AdapterError, match="has no adapter_model"):
        assert_loads(folder)


@pytest.mark.parametrize(
    ("name", "header", "size", "words"),
    [
        (WEIGHTS, tensor_files.MAX_HEADER_BYTES + 1, 2**30, "bytes of header, above the limit"),
        (WEIGHTS, 8, tensor_files.MAX_BYTES + 1, "bytes, above the limit"),
        (CONFIG, 0, 2**30, "above the limit"),
    ],
)
def test_sizes_past_the_limits_are_refused_unread(folder, name, header, size, words):
    (folder / name).write_bytes(header.to_bytes(8, "little"))
    os.truncate(folder / name, size)  # a hole: it takes no disk
    start = time.process_time()
    with pytest.raises(AdapterError, match=words):
        assert_loads(folder)
    assert time.process_time() - start < 0.5


def test_too_many_tensors(folder):
    entry = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
    header = json.dumps(dict.fromkeys(range(tensor_files.MAX_TENSORS + 1), entry)).encode()
    (folder / WEIGHTS).write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(AdapterError, match="500,001 tensors, above the limit"):
        assert_loads(folder)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.sampled_from("abc"),
    st.sampled_from(["dtype", "shape", "data_offsets"]),
    st.lists(st.sampled_from([0, 1, 2, 3, 6, 24, 48, -2, -3, 2**40, "a", None]), max_size=3)
    | st.sampled_from(["F32", "F16", "", None, 3]),
)
def test_a_header_is_read_as_safetensors_reads_it(tmp_path_factory, key, field, value):
    raw = save({"a": torch.rand(2, 3), "b": torch.rand(6), "c": torch.rand(0, 2)}, {"by": "test"})
    end = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:end])
    header[key][field] = value
    text = json.dumps(dict(reversed(header.items()))).encode()
    path = tmp_path_factory.getbasetemp() / "edited.safetensors"
    path.unlink(missing_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text + raw[end:])
    copy = copy_file(path, path.stat().st_size)
    read = functools.partial(tensor_files.read_tensors, copy, tensor_files.TensorBudget())
    try:
        expected = load_file(path)
    except (SafetensorError, RuntimeError):
        with pytest.raises(AdapterError):
            read()
    else:
        torch.testing.assert_close(read(), expected, rtol=0, atol=0)


def loads_or_is_refused(source):
    """Whether it loads. Any other exception than ours fails the test."""
    try:
        Loaded(BASE, source)
    except AdapterError as error:
        assert str(error).endswith(".") and "\n" not in str(error)
        return False
    return True


@pytest.mark.parametrize("name", [WEIGHTS, CONFIG, "adapter_model.bin"])
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_any_damaged_bytes(folder, name):
    torch.save(SAVED.tensors, folder / "adapter_model.bin")
    path, pick = folder / name, random.Random(0)
    whole, refused = path.read_bytes(), 0
    for _ in range(60):
        path.write_bytes(whole[: pick.randrange(len(whole))])
        assert not loads_or_is_refused(path)
        damaged = bytearray(whole)
        damaged[pick.randrange(min(len(whole), 3000))] = pick.randrange(256)
        path.write_bytes(damaged)
        refused += not loads_or_is_refused(path)
    assert refused > 30


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)
_FIELDS = """r lora_alpha rank_pattern alpha_pattern use_rslora target_parameters peft_version bias
    auto_mapping lora_B_layout unsloth_fused_expert_lora modules_to_save init_lora_weights
    moelora_orientation moelora_b_packing""".split()  # noqa: SIM905


@settings(max_examples=300, derandomize=True, deadline=None)
@given(trainer=st.sampled_from(list(TRAINERS)), field=st.sampled_from(_FIELDS), value=_JSON)
def test_any_value_in_any_field(trainer, field, value):
    _, saved = trained_by(trainer, BASE)
    saved.config[field] = value
    loads_or_is_refused(saved)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(
    trainer=st.sampled_from(list(TRAINERS)),
    place=st.integers(0, 999),
    damage=st.none() | st.lists(st.sampled_from([0, 1, 2, 4, 5, 10, 20, 24]), max_size=4),
)
def test_any_tensor_lost_or_reshaped(trainer, place, damage):
    _, saved = trained_by(trainer, BASE)
    key = sorted(saved.tensors)[place % len(saved.tensors)]
    shape = saved.tensors.pop(key).shape
    if damage is not None:
        saved.tensors[key] = torch.ones(damage)
    if loads_or_is_refused(saved):
        is_one_experts_own_factor = trainer == "bridge_shared_outer" and len(shape) == 2
        fits = damage is not None and tuple(damage[-2:]) == shape[-2:]
        assert fits or (is_one_experts_own_factor and (damage is None or 0 in damage))
