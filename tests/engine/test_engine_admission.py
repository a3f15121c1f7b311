"""A bad adapter fails its own requests, and never the engine."""

import contextlib
import dataclasses
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import trainer_side
import worker_probes
from launching import FORKED_RANKS
from offline import EngineError
from parity import assert_matches_peft
from safetensors.torch import load_file, save_file

from moelora_patches.vllm.versions.release import since

PARALLEL = {
    "one": {"scheduler_cls": "schedulers.Counting"},
    "tensor": {"tensor_parallel_size": 2, "variables": FORKED_RANKS},
    "pipeline": {"pipeline_parallel_size": 2},
}


@pytest.fixture(scope="module")
def toy(toys):
    return toys("qwen3_moe")


@pytest.fixture(
    scope="module",
    params=[
        ("torch", "one"),
        ("torch", "tensor"),
        pytest.param(("torch", "pipeline"), marks=pytest.mark.full_matrix),
        pytest.param(("gpu", "one"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def engine(request, toy, start):
    mode, layout = request.param
    with start(toy, mode, max_loras=2, max_cpu_loras=2, **PARALLEL[layout]) as engine:
        engine.assert_moelora_serves()
        engine.layout = layout
        yield engine


def own_copy(toy, adapter, folder):
    shutil.copytree(toy.adapter_path(adapter), folder)
    return dataclasses.replace(toy.case(adapter), adapter=str(folder), path=str(folder))


def poison_the_last_rank(folder):
    """One value, in the part of the adapter that only the last of several workers reads."""
    tensors = load_file(folder / "adapter_model.safetensors")
    key = "base_model.model.model.layers.1.mlp.experts.lora_A.weight"
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors[key][-1, -1] = float("nan")
    save_file(tensors, folder / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("damage", "words"), [(poison_the_last_rank, "NaN"), (shutil.rmtree, "No adapter found")]
)
def test_first_loaded_by_a_request(toy, engine, tmp_path, damage, words):
    bad = own_copy(toy, "fused", tmp_path / "bad")
    damage(tmp_path / "bad")
    good = [toy.case(None), toy.case("all_linear")]
    first, *others, last = engine.outcomes([bad, *good, bad])
    assert others == [case.continuation for case in good]
    assert first == last and "moelora refuses the adapter" in first and words in first
    assert bad.adapter not in engine.loaded()
    assert engine.outcomes([bad]) == [first]
    with pytest.raises(EngineError, match=words):
        engine.add(bad.adapter, bad.path)

    shutil.copytree(toy.adapter_path("fused"), bad.path, dirs_exist_ok=True)
    assert_matches_peft(engine, [bad, *good])


def test_damaged_after_it_was_evicted(toy, engine, tmp_path):
    case = own_copy(toy, "fused", tmp_path / "evicted")
    assert_matches_peft(engine, [case])
    poison_the_last_rank(tmp_path / "evicted")
    assert_matches_peft(engine, [case])
    assert_matches_peft(engine, [toy.case("per_expert"), toy.case("down_only")])
    assert "NaN" in engine.outcomes([case])[0]


def check_other_bytes_on_one_rank(toy, engines, folder):
    """`engines` get every call at once."""
    machines = [folder / "a", folder / "b"]
    for machine in machines:
        shutil.copytree(toy.adapter_path("fused"), machine / "adapter")
    weights = machines[1] / "adapter" / "adapter_model.safetensors"
    whole = weights.read_bytes()
    case = dataclasses.replace(toy.case("fused"), adapter="by machine", path="./adapter")
    for engine in engines:
        engine.call("on_workers", worker_probes.work_in_own_folder, machines)
    with ThreadPoolExecutor() as ranks:
        for content, words in ((whole[:-4] + bytes(4), "different bytes"), (b"", "cannot be read")):
            weights.write_bytes(content)
            assert all(words in one for (one,) in ranks.map(lambda e: e.outcomes([case]), engines))
        weights.write_bytes(whole)
        list(ranks.map(lambda engine: assert_matches_peft(engine, [case]), engines))


def test_workers_that_read_different_bytes(toy, engine, tmp_path):
    if engine.layout == "one":
        pytest.skip("it has one worker")
    check_other_bytes_on_one_rank(toy, [engine], tmp_path)


@pytest.mark.full_matrix
def test_ranks_under_torchrun_that_read_different_bytes(toy, start, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
    options = {"tensor_parallel_size": 2, "distributed_executor_backend": "external_launcher"}
    starts = [
        start(toy, "torch", variables=shared | {"RANK": rank, "LOCAL_RANK": rank}, **options)
        for rank in "01"
    ]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as ranks:
        check_other_bytes_on_one_rank(toy, list(ranks.map(stack.enter_context, starts)), tmp_path)


def test_a_failed_reload_keeps_the_old_adapter(toy, engine, tmp_path):
    case = own_copy(toy, "fused", tmp_path / "reloaded")
    assert_matches_peft(engine, [case])
    poison_the_last_rank(tmp_path / "reloaded")
    with pytest.raises(EngineError, match="NaN"):
        engine.add(case.adapter, case.path, load_inplace=True)
    assert "NaN" in engine.outcomes([case], load_inplace=True)[0]
    assert_matches_peft(engine, [case])

    new = dataclasses.replace(toy.case("down_only"), adapter=case.adapter, path=case.path)
    shutil.copytree(toy.adapter_path("down_only"), case.path, dirs_exist_ok=True)
    assert engine.outcomes([new], load_inplace=True) == [new.continuation]
    assert_matches_peft(engine, [new])


@pytest.mark.parametrize("loss", ["crowded", "removed"])
def test_a_running_request_outlives_its_adapters_file(toy, engine, tmp_path, loss):
    case = own_copy(toy, "fused", tmp_path / "running")
    engine.call("begin", case.prompt, (case.adapter, engine.number(case.adapter), case.path))
    shutil.rmtree(case.path)
    if loss == "removed":
        engine.remove(case.adapter)
    for name in ("per_expert", "down_only") if loss == "crowded" else ():
        engine.add(name, toy.adapter_path(name))
    assert (case.adapter in engine.loaded()) == (loss == "crowded")
    assert engine.call("finish") == case.continuation


def test_checkpointed_workers_get_no_orders_until_they_wake(toy, engine):
    case = toy.case("fused")
    engine.add(case.adapter, case.path)
    engine.call("with_llm", trainer_side.checkpoint_the_workers, True)
    try:
        with pytest.raises(EngineError, match="Call wake_up first"):
            engine.add("down_only", toy.adapter_path("down_only"), load_inplace=True)
        assert engine.remove(case.adapter)
    finally:
        engine.call("with_llm", trainer_side.checkpoint_the_workers, False)
    assert_matches_peft(engine, [case, toy.case("down_only")])


def test_a_pooling_model(toy, start, tmp_path):
    bad, bare = (own_copy(toy, "fused_with_attention", tmp_path / name) for name in ("bad", "bare"))
    poison_the_last_rank(tmp_path / "bad")
    weights = tmp_path / "bare" / "adapter_model.safetensors"
    tensors = load_file(weights)
    save_file({k.replace("model.layers", "layers"): v.clone() for k, v in tensors.items()}, weights)
    adapters = [(case.adapter, number, case.path) for number, case in enumerate((bad, bare), 1)]
    with start(toy, "torch", runner="pooling", convert="embed") as engine:
        error, adapted, base = engine.call("embed", bare.prompt, [*adapters, None])
    if since("0.33"):
        assert "NaN" in error
    else:  # the host's output has no place for an error
        assert error == [] and "NaN" in engine.log.read_text()
    for name, vector in (("fused_with_attention", adapted), (None, base)):
        assert last_state_distance(toy.model(name), bare.prompt, vector) < 0.002
    assert last_state_distance(toy.model(None), bare.prompt, adapted) > 0.05


def last_state_distance(model, prompt, vector):
    state = model(input_ids=torch.tensor([prompt]), output_hidden_states=True).hidden_states[-1]
    return (state[0, -1] / state[0, -1].norm() - torch.tensor(vector)).abs().max()


def test_a_name_stays_on_its_line_of_the_log(toy, engine, tmp_path):
    case = dataclasses.replace(toy.case("fused"), adapter="a\nERROR forged", path=str(tmp_path))
    assert "No adapter found" in engine.outcomes([case])[0]
    (line,) = (line for line in engine.log.read_text().splitlines() if "forged" in line)
    assert "moelora refuses" in line
