"""Layers that real SGLang has been made to bypass or to load otherwise, which no list names."""

import copy
from types import SimpleNamespace

import pytest
from cpu_host.faulty_layers import LONG
from parity import Toy, assert_matches_peft
from peft import LoraConfig, get_peft_model
from sglang_engine import scored_request, start

FAULTY = {"TEST_FAULTY_LAYERS": "1"}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return Toy("qwen3_moe", tmp_path_factory.mktemp("toy"))


def adapter_on(toy, layer, projection):
    name, target = f"{projection}-{layer}", f"layers.{layer}.self_attn.{projection}"
    config = LoraConfig(r=4, lora_alpha=16, target_modules=[target], init_lora_weights=False)
    model = get_peft_model(copy.deepcopy(toy.model(None)), config).eval()
    return toy.adopt(name, SimpleNamespace(write=model.save_pretrained), model)


@pytest.fixture(scope="module")
def engine(toy, tmp_path_factory):
    paths = {"fused": toy.adapter_path("fused")}
    folder = tmp_path_factory.mktemp("engine")
    with start(toy.path, folder, lora_paths=paths, variables=FAULTY) as engine:
        assert "could not check" not in engine.log.read_text()
        yield engine


@pytest.mark.parametrize(
    ("layer", "projection", "words"),
    [(0, "o_proj", "does not call"), (1, "o_proj", "does not call"), (0, "v_proj", "other rows")],
    ids=["in decoding", "in a prefill", "in halves"],
)
def test_the_start_finds_a_bypass(toy, engine, layer, projection, words):
    path = toy.adapter_path(adapter_on(toy, layer, projection))
    is_loaded, cause = engine.call("load_lora_adapter", lora_name="bad", lora_path=path)
    assert not is_loaded and words in cause and f"layers.{layer}.self_attn" in cause
    assert_matches_peft(engine, [toy.case("fused"), toy.case(None)])


def test_the_start_finds_weights_that_the_loader_has_changed(toy, tmp_path):
    """Reversed rows, reversed columns, k and v exchanged, and a scale after the load."""
    paths, variables = {"fused": toy.adapter_path("fused")}, {"TEST_CHANGED_LOADS": "1"}
    with start(toy.path, tmp_path, lora_paths=paths, variables=variables, tp_size=2) as engine:
        for layer, projection in ((0, "q_proj"), (0, "o_proj"), (1, "k_proj"), (1, "o_proj")):
            path = toy.adapter_path(adapter_on(toy, layer, projection))
            is_loaded, cause = engine.call("load_lora_adapter", lora_name="bad", lora_path=path)
            assert not is_loaded and "reorders or changes" in cause
            assert f"layers.{layer}.self_attn" in cause
        adapted, plain = engine.generate([toy.case("fused"), toy.case(None)])
        assert adapted[1] != plain[1]


def test_a_later_bypass_fails_only_that_adapters_requests(toy, engine):
    name = adapter_on(toy, 1, "v_proj")
    assert engine.call("load_lora_adapter", lora_name=name, lora_path=toy.adapter_path(name))[0]
    assert_matches_peft(engine, [toy.case(name)])
    # The first ends in the very step that bypasses. The cache may then hold a wrong prefix.
    for length, new_tokens in ((LONG, 0), (LONG, 1), (10, 4)):
        request = scored_request([toy.case(name, length)])
        request["sampling_params"]["max_new_tokens"] = new_tokens
        with pytest.raises(RuntimeError, match="does not call that layer"):
            engine.call("generate", **request)
        assert_matches_peft(engine, [toy.case("fused", length), toy.case(None)])


@pytest.mark.parametrize(
    ("variables", "words"),
    [(FAULTY, "does not call that layer"), ({"TEST_EXPERTS_SCALE": "1.25"}, "computes otherwise")],
    ids=["an adapter of the command line", "experts with another scale"],
)
def test_the_start_stops(toy, tmp_path, variables, words):
    paths = {"first": toy.adapter_path(adapter_on(toy, 0, "o_proj"))}
    with (
        pytest.raises(ConnectionError),
        start(toy.path, tmp_path, lora_paths=paths, variables=variables),
    ):
        pass
    assert words in (tmp_path / "engine.log").read_text()
