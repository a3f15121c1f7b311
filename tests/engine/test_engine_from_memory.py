"""Adapters and base weights that reach the engine with no file, from us and from RL frameworks."""

import dataclasses
import re
import shutil
from functools import partial
from pathlib import Path

import framework_side
import pytest
import trainer_side
import worker_probes
from hosts import GPU, needs, since
from launching import PREFIX_CACHING, TIMEOUT_SECONDS, end, launch, tail
from merging import Merged
from offline import EngineError
from parity import NEW_TOKENS, assert_matches_peft, matches
from safetensors.torch import save_file

# The second lets the tests send their own functions to the workers.
_VARIABLES = "VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_ALLOW_INSECURE_SERIALIZATION"
OWN_PROCESS = {"variables": dict.fromkeys(_VARIABLES, "1")}
LAYOUTS = {
    "in_process": {},
    "worker_processes": OWN_PROCESS | {"tensor_parallel_size": 2},
    "engine_process": OWN_PROCESS,
}


@pytest.fixture(scope="module")
def toy(toys):
    return toys("qwen3_moe")


@pytest.fixture(scope="module")
def cases(toy):
    return toy.cases_of_one_prompt(("fused_with_attention", "per_expert"), 18).values()


@pytest.fixture(
    scope="module",
    params=[
        ("torch", "in_process"),
        ("torch", "worker_processes"),
        pytest.param(("torch", "engine_process"), marks=pytest.mark.full_matrix),
        pytest.param(("gpu", "engine_process"), marks=pytest.mark.gpu),
        pytest.param(("gpu", "in_process"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def shared_engine(request, toy, start):
    mode, layout = request.param
    options = {"enable_sleep_mode": mode == "gpu", **PREFIX_CACHING}
    with start(toy, mode, max_loras=2, max_cpu_loras=2, **options, **LAYOUTS[layout]) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    for name in shared_engine.loaded():
        shared_engine.remove(name)


def load(engine, case, name="policy", **options):
    device = "cuda" if "gpu" in engine.label else "cpu"
    function = partial(trainer_side.load, device=device, **options)
    path = engine.call("with_llm", function, name, engine.number(name), case.path)
    return dataclasses.replace(case, adapter=name, path=path)


@pytest.mark.parametrize("adapter", ["per_expert_sparse", "all_linear", "dora_head"])
def test_it_is_served_as_peft_computes_it(toy, engine, adapter):
    assert_matches_peft(engine, [load(engine, toy.case(adapter)), toy.case(None)])


def test_tensors_on_the_gpu_reach_the_pool_there_and_come_back_after_an_eviction(toy, engine):
    is_on_gpu, case = "gpu" in engine.label, toy.case("fused_with_attention")
    engine.call("on_workers", worker_probes.trips_through_the_cpu)
    loaded = load(engine, case)
    assert_matches_peft(engine, [loaded])
    trips, *_ = engine.call("on_workers", worker_probes.trips_through_the_cpu)
    assert set(trips) == (set() if is_on_gpu else {"piece", "pack"})
    engine.call("with_llm", trainer_side.sleep, 1)  # which waits for its move to CPU memory
    engine.call("with_llm", trainer_side.wake_up)
    assert_matches_peft(engine, [toy.case("per_expert"), toy.case("down_only")])
    assert_matches_peft(engine, [loaded])


@pytest.mark.parametrize("where", ["front end", "worker"])
def test_tensors_like_the_last_are_packed_by_its_plan(toy, engine, tmp_path, where):
    case = toy.case("per_expert")
    tensors, _ = trainer_side.in_memory(case.path)
    before = shutil.copytree(case.path, tmp_path / "before")
    save_file({k: one.flip(0) for k, one in tensors.items()}, before / "adapter_model.safetensors")
    answers, counts = [], []
    try:
        for folder in (str(before), case.path):
            counts.append(engine.call("on_workers", worker_probes.stage_on_the_cpu, True)[0])
            if where == "worker":
                given = "policy", engine.number("policy"), "absent", folder
                engine.call("on_workers", framework_side.add_in_worker, *given)
                current = dataclasses.replace(case, adapter="policy", path="absent")
            else:
                current = load(engine, dataclasses.replace(case, path=folder))
            answers += engine.generate([current])
    finally:
        counts.append(engine.call("on_workers", worker_probes.stage_on_the_cpu, False)[0])
    assert not matches(case, answers[0]) and matches(case, answers[1])
    assert tuple(counts[2]) == (counts[1][0], counts[1][1] + 1)


def test_a_replacement_is_all_or_nothing_and_meets_no_stale_prefix(engine, cases):
    for case, other in (cases, reversed(cases)):
        current = load(engine, case)
        with pytest.raises(EngineError, match=r"^AdapterError: moelora refuses.*NaN"):
            load(engine, other, is_poisoned=True)
        for _ in range(2):  # the second finds its prefix in the cache
            (answer,) = engine.generate([current], prompt_logprobs=None)
            assert matches(case, answer) and not matches(other, answer)


def test_it_is_dropped_only_when_asked(toy, engine):
    first = load(engine, toy.case("fused"))
    assert_matches_peft(engine, [toy.case(name) for name in ("per_expert", "down_only")])
    second = load(engine, toy.case("down_only"), "second")
    with pytest.raises(EngineError, match=r"never dropped.*--max-cpu-loras"):
        load(engine, toy.case("fused"), "third")
    assert_matches_peft(engine, [toy.case("all_linear"), first, second])
    engine.remove("policy")
    assert "came from memory, and has been removed" in engine.outcomes([first])[0]


def test_it_survives_sleep_and_may_be_replaced_meanwhile(toy, engine, cases):
    old, new = cases
    kept = load(engine, toy.case("fused"), "kept")
    assert_matches_peft(engine, [kept, load(engine, old)])
    engine.call("with_llm", trainer_side.sleep, 1)
    new = load(engine, new)
    engine.call("with_llm", trainer_side.wake_up)
    assert_matches_peft(engine, [kept, new])


def test_a_copy_of_the_embedding_is_checked_during_sleep(toy, engine):
    key = "base_model.model.model.embed_tokens.weight"
    copy = toy.model(None).model.embed_tokens.weight.detach().numpy()
    trained = copy[::-1].copy()
    engine.call("with_llm", trainer_side.sleep, 1)
    is_on_cpu = "gpu" not in engine.label
    try:
        if is_on_cpu:
            engine.call("on_workers", "negate_the_embedding")
        case = load(engine, toy.case("fused"), others={key: copy})
        other = load(engine, toy.case("fused"), "other", others={key: trained})
    finally:
        if is_on_cpu:
            engine.call("on_workers", "negate_the_embedding")
        engine.call("with_llm", trainer_side.wake_up)
    assert_matches_peft(engine, [case])
    assert not matches(other, engine.generate([other])[0])
    ranks = engine.call("on_workers", worker_probes.held_bytes)
    assert sum(held[-1] - held[-2] for held in ranks) == 2 * trained.size  # only what differs


@pytest.mark.parametrize(
    ("where", "add"),
    [("on_workers", framework_side.add_in_worker), ("with_llm", framework_side.add_in_front_end)],
)
def test_a_request_is_served_from_its_tensors_though_its_path_exists(
    toy, engine, cases, where, add
):
    decoy = toy.adapter_path("down_only")
    for case in (*cases, toy.case("fused")):
        engine.call(where, add, "policy", engine.number("policy"), decoy, case.path)
        assert engine.loaded() == {"policy"}
        current = dataclasses.replace(case, adapter="policy", path=decoy)
        assert matches(case, engine.generate([current], prompt_logprobs=None)[0])


def test_prompts_that_carry_tensors_leave_only_the_newest_loaded(toy, engine):
    cases = [toy.case(name) for name in ("fused", "fused", "per_expert", "down_only", "all_linear")]
    numbers = [engine.number(name) for name in ("a", "a", "b", "c", "c")]  # "c" changes
    asked = [case.prompt for case in cases], numbers, [case.path for case in cases]
    tokens = engine.call("with_llm", framework_side.generate_with_tensors, *asked)
    assert tokens == [case.continuation for case in cases]
    assert engine.loaded() == {"b", "c"}


def test_an_adapter_that_vllm_has_read_replaces_the_old_one(toy, engine):
    old = toy.case("down_only")
    engine.add("policy", old.path)
    for name in ("per_expert_plain", "fused"):
        new = toy.case(name)
        engine.call("on_workers", framework_side.add_to_manager, engine.number("policy"), new.path)
        assert_matches_peft(engine, [dataclasses.replace(new, adapter="policy", path=old.path)])


def test_an_unknown_patch_of_the_hosts_loader_is_named(toy, engine):
    engine.call("on_workers", framework_side.patch_the_hosts_loader, True)
    try:
        with pytest.raises(EngineError, match=r"framework_side has replaced .*_load_adapter"):
            engine.add("policy", toy.adapter_path("fused"))
    finally:
        engine.call("on_workers", framework_side.patch_the_hosts_loader, False)
    assert_matches_peft(engine, [toy.case("fused")])


@pytest.mark.parametrize(
    "how", ["checkpoint names", "wrapped names", pytest.param("reload", marks=needs("0.19"))]
)
def test_a_sync_of_the_base_weights_reaches_every_layer(toy, engine, how):
    if how != "reload" and since("0.33") and not since("0.35"):
        pytest.skip("with LoRA on experts, this vLLM cannot process its weights again")
    head = Merged(toy, "tinker").add("lm_head").case("head_and_experts")
    engine.call("on_workers", framework_side.spoil_base_weights)
    engine.call("on_workers", framework_side.sync_base_weights, toy.path, how)
    assert_matches_peft(engine, [toy.case(None), toy.case("all_linear"), head])


@pytest.mark.full_matrix
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text", "glm4_moe", "qwen2_moe"])
@pytest.mark.parametrize("how", ["checkpoint names", "wrapped names"])
def test_a_start_on_dummy_weights_and_then_a_sync(toys, start, family, how):
    toy = toys(family)
    with start(toy, "torch", load_format="dummy") as engine:
        engine.call("on_workers", framework_side.sync_base_weights, toy.path, how)
        assert_matches_peft(engine, [toy.case(None), toy.case("fused_with_attention")])


@pytest.mark.parametrize(
    ("mode", "layout"),
    [
        pytest.param("torch", "in_process", marks=pytest.mark.full_matrix),
        pytest.param("gpu", "in_process", marks=pytest.mark.gpu),
        pytest.param("gpu", "engine_process", marks=pytest.mark.gpu),
    ],
)
def test_500_replacements_with_sleep_between_them_leave_memory_flat(toy, start, mode, layout):
    path, device = toy.adapter_path("fused"), "cuda" if mode == "gpu" else "cpu"
    with start(toy, mode, enable_sleep_mode=mode == "gpu", **LAYOUTS[layout]) as engine:
        sizes = engine.call("with_llm", framework_side.memory_over_replacements, path, 500, device)
    adapter_bytes = Path(path, "adapter_model.safetensors").stat().st_size
    growth = [last - early for early, last in zip(*sizes, strict=True)]
    print(f"CPU and GPU memory grew by {growth} bytes, with adapters of {adapter_bytes:,}.")
    assert max(growth) < 45 * adapter_bytes  # a tenth of what keeping them would take


def test_mistaken_arguments_are_named(toy, engine):
    with pytest.raises(EngineError, match="a name and a positive integer id, not 1 and 'policy'"):
        engine.call("with_llm", trainer_side.load, 1, "policy", toy.adapter_path("fused"))


@pytest.mark.parametrize("mode", ["torch", GPU])
def test_an_asynchronous_engine_ends_a_request_on_its_first_version(toy, start, cases, mode):
    old, new = cases
    script = partial(trainer_side.replace_during_a_request, old.prompt, old.path, new.path)
    script = partial(script, device="cuda" if mode == "gpu" else "cpu")
    with start(toy, mode, instead=script, **PREFIX_CACHING, **OWN_PROCESS) as engine:
        was_running, (undisturbed, straddling, later), mistake = engine.result
    assert was_running and straddling == undisturbed
    assert undisturbed[:NEW_TOKENS] == old.continuation != later[:NEW_TOKENS] == new.continuation
    assert "Await load_adapter_async" in mistake


def test_the_example_learns_on_its_newest_weights(tmp_path):
    example, log = Path(__file__).parents[2] / "examples" / "rl_loop.py", tmp_path / "example.log"
    process = launch([example], "torch", log, {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    try:
        assert process.wait(TIMEOUT_SECONDS) == 0, tail(log)
    finally:
        end(process)
    steps = re.findall(r"reward (\S+), engine against trainer (\S+)", log.read_text())
    rewards, gaps = ([float(one) for one in column] for column in zip(*steps, strict=True))
    print(rewards, gaps)
    assert rewards[0] < 0.3 and rewards[-1] > 0.6 and max(gaps) < 0.01
