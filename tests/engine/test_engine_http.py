"""Loading and unloading adapters on a running server."""

import dataclasses
import shutil
from pathlib import Path

import pytest
from parity import assert_matches_peft, matches
from racing import WEIGHTS, WRITERS, race, two_saves, versions_in_responses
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


def test_by_default_host_memory_holds_more_adapters_than_the_pool(toy, server, tmp_path):
    case = dataclasses.replace(toy.case("fused"), adapter="evicted")
    assert server.load("evicted", shutil.copytree(case.path, tmp_path / "evicted"))[0] == 200
    shutil.rmtree(tmp_path / "evicted")
    assert_matches_peft(server, [toy.case(name) for name in AT_START])
    assert_matches_peft(server, [case])
    assert server.metrics()["moelora_host_evictions_total"] == 0
    assert server.unload("evicted")[0] == 200


@pytest.fixture(scope="module")
def saves(toy):
    return two_saves(toy, "all_linear")


def test_a_mix_of_two_saves_would_show(server, saves, tmp_path):
    first, second = (Path(case.path, WEIGHTS).read_bytes() for case in saves)
    folder = shutil.copytree(saves[0].path, tmp_path / "mixed")
    (folder / WEIGHTS).write_bytes(second[: len(first) // 16] + first[len(first) // 16 :])
    assert server.load("mixed", folder)[0] == 200
    _, answer = server.complete("mixed", saves[0].prompt)
    assert not any(matches(case, answer) for case in saves)
    assert server.unload("mixed")[0] == 200


@pytest.mark.parametrize("loads", [20, pytest.param(1000, marks=pytest.mark.full_matrix)])
def test_a_load_that_races_a_writer_gets_one_whole_save_or_a_400(server, saves, tmp_path, loads):
    outcomes = race(server, saves, tmp_path, loads)
    print(*sorted(outcomes.items()), sep="\n")
    assert outcomes.total() == loads and server.is_healthy()
    assert len({writer for writer, outcome in outcomes if outcome != "refused"}) >= len(WRITERS) - 2


@pytest.mark.parametrize("rounds", [4, pytest.param(50, marks=pytest.mark.full_matrix)])
def test_one_request_sees_one_version(server, saves, rounds):
    prompt, greedy = saves[0].prompt, {"temperature": 1, "top_k": 1}
    bodies = [{"prompt": prompt, "n": 32, **greedy}, {"prompt": [prompt] * 32}] * rounds
    found = versions_in_responses(server, saves, bodies)
    assert all(versions in ({(True, False)}, {(False, True)}) for versions in found), found
    assert rounds < 50 or len(set().union(*found)) == 2
