"""Loading and unloading adapters on a running server."""

import dataclasses
import shutil

import pytest
from parity import assert_matches_peft
from safetensors.torch import load_file, save_file
from server import serve

AT_START = ("per_expert", "fused_with_attention", "all_linear")


@pytest.fixture(scope="module")
def toy(toys):
    return toys("mixtral")


@pytest.fixture(scope="module")
def server(toy, tmp_path_factory):
    with serve(toy, "torch", AT_START, tmp_path_factory.mktemp("server")) as server:
        server.assert_moelora_serves()
        yield server


def test_adapters_named_at_start_are_served_together(toy, server):
    assert server.models() == {"base", *AT_START}
    assert_matches_peft(server, [toy.case(name, 40) for name in (None, *AT_START)])


def test_load_replace_and_unload(toy, server):
    old, new = (
        dataclasses.replace(toy.case(name), adapter="late") for name in ("fused", "down_only")
    )
    assert server.load("late", old.path)[0] == 200
    assert "late" in server.models()
    assert_matches_peft(server, [old, toy.case("all_linear")])
    assert server.load("late", new.path, load_inplace=True)[0] == 200
    assert_matches_peft(server, [new])
    assert server.request("/v1/unload_lora_adapter", lora_name="late")[0] == 200
    assert server.request("/v1/completions", model="late", prompt=new.prompt)[0] == 404


def truncate(weights):
    weights.write_bytes(weights.read_bytes()[:1000])


def narrow(weights):
    save_file({k: v[:, :-1].contiguous() for k, v in load_file(weights).items()}, weights)


def poison(weights):
    save_file({k: v * float("nan") for k, v in load_file(weights).items()}, weights)


def delete(weights):
    shutil.rmtree(weights.parent)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, "cannot be read"),
        (narrow, "Serve the base model"),
        (poison, "NaN"),
        (delete, "No adapter found"),
    ],
)
def test_a_bad_file_fails_only_its_own_load(toy, server, tmp_path, damage, message):
    folder = shutil.copytree(toy.adapter_path("fused"), tmp_path / "bad")
    damage(folder / "adapter_model.safetensors")
    status, text = server.load("bad", folder)
    assert status == (404 if damage is delete else 400)
    assert message in text
    assert "bad" not in server.models()
    assert_matches_peft(server, [toy.case(None), toy.case("per_expert")])


def test_a_file_damaged_after_eviction_fails_only_its_own_requests(toy, server, tmp_path):
    folder = shutil.copytree(toy.adapter_path("fused"), tmp_path / "evicted")
    assert server.load("evicted", folder)[0] == 200
    others = [toy.case(name) for name in AT_START]
    assert_matches_peft(server, others)
    poison(folder / "adapter_model.safetensors")
    status, text = server.request("/v1/completions", model="evicted", prompt=[1, 2, 3])
    assert status == 400
    assert "NaN" in text
    assert_matches_peft(server, [toy.case(None), *others])
    assert server.request("/v1/unload_lora_adapter", lora_name="evicted")[0] == 200
