"""`moelora convert`: where it writes, and what it leaves behind."""

import errno
import math

import pytest
import tool_adapters as adapters
import torch
from tool_models import save_config, tiny_model


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def convert(moelora, tmp_path):
    model = tiny_model("qwen3_moe")
    base = save_config(model, tmp_path)
    adapters.peft_adapter(model, tmp_path / "in")

    def run(output, source="in"):
        paths = tmp_path / source, tmp_path / output
        return moelora("convert", *paths, "--to", "fused", "--model", base)

    return run


@pytest.mark.parametrize("source", ["in", "link", f"in/{adapters.WEIGHTS}"])
@pytest.mark.parametrize("output", ["in", "in/a/b", "link", "link/a", "base/../in/a"])
def test_never_over_or_inside_its_input(convert, tmp_path, source, output):
    (tmp_path / "link").symlink_to("in")
    before = contents(tmp_path)
    status, _, message = convert(output, source)
    assert (status, "adapter's own folder" in message) == (2, True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("output", ["base", "base/config.json", "base/config.json/a"])
def test_an_occupied_output_is_refused(convert, tmp_path, output):
    before = contents(tmp_path)
    status, _, message = convert(output)
    assert (status, len(message.splitlines())) == (2, 1)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("output", ["empty", "new/é x"])
def test_an_empty_or_new_output_is_filled(convert, tmp_path, output):
    (tmp_path / "empty").mkdir()
    assert convert(output).status == 0
    files = sorted((tmp_path / output).iterdir())
    assert [path.name for path in files] == [adapters.CONFIG, adapters.WEIGHTS]
    assert {path.stat().st_mode for path in files} == {
        (tmp_path / "base/config.json").stat().st_mode
    }
    assert not list(tmp_path.rglob(".moelora*"))


@pytest.mark.parametrize(
    ("error", "status"), [(OSError(errno.ENOSPC, "No space"), 2), (KeyboardInterrupt, 130)]
)
def test_a_write_that_stops_leaves_nothing(convert, tmp_path, mocker, error, status):
    mocker.patch("moelora_plugin.commands.convert.peft_file.save_file", side_effect=error)
    before = contents(tmp_path)
    assert convert("out").status == status
    assert contents(tmp_path) == before


def test_nan_is_refused(convert, tmp_path):
    fields, tensors = adapters.load(tmp_path / "in")
    next(iter(tensors.values()))[0, 0] = math.nan
    adapters.save(tmp_path / "in", fields, tensors)
    status, _, message = convert("out")
    assert (status, "NaN" in message, (tmp_path / "out").exists()) == (1, True, False)


def test_an_ambiguous_file_is_not_written_as_fact(convert, tmp_path):
    _, tensors = adapters.load(tmp_path / "in")
    adapters.save(tmp_path / "in", {"r": 4, "lora_alpha": 6}, tensors)
    status, _, message = convert("out")
    assert (status, "moelora_b_packing" in message, (tmp_path / "out").exists()) == (1, True, False)


def test_weights_that_the_model_never_runs_are_named(convert, tmp_path):
    fields, tensors = adapters.load(tmp_path / "in")
    tensors |= {f"mtp.fc.lora_{side}.weight": torch.ones(4, 4) for side in "AB"}
    adapters.save(tmp_path / "in", fields, tensors)
    status, _, message = convert("out")
    assert (status, "mtp.fc" in message) == (0, True)


def test_it_needs_a_model(convert, moelora, tmp_path):
    status, _, message = moelora("convert", tmp_path / "in", tmp_path / "out", "--to", "fused")
    assert (status, "--model" in message) == (2, True)
