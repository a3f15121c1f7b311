"""Each trainer's layout through real vLLM, against its deltas merged into transformers."""

import pytest
import worker_probes
from hosts import GPU
from merging import Merged
from offline import EngineError
from parity import assert_matches_peft
from trainers import PREFIX, TRAINERS

from moelora_patches.vllm.versions.release import since

LAYERS = ("model.layers.0", "model.layers.1")


class TestQwen3:
    @pytest.fixture(scope="class", params=["torch", GPU])
    @classmethod
    def engine(cls, request, toys, start):
        with start(
            toys("qwen3_moe"),
            request.param,
            max_loras=18,
            max_num_seqs=18,
            max_num_batched_tokens=32,
        ) as engine:
            engine.assert_moelora_serves()
            yield engine

    @pytest.fixture
    def toy(self, toys):
        return toys("qwen3_moe")

    def test_every_layout_in_one_batch(self, toy, engine):
        cases = [Merged(toy, trainer).case() for trainer in TRAINERS]
        assert_matches_peft(engine, [toy.case(None), *cases])

    def test_partial_adapters(self, toy, engine):
        names = ("peft_per_expert", "tinker", "bridge_stacked", "unsloth_grouped")
        cases = [Merged(toy, name, partial=True).case(f"partial_{name}") for name in names]
        assert_matches_peft(engine, cases)

    @pytest.mark.parametrize(
        "trunk", ["", "model.language_model.", "language_model.model."], ids=["bare", "v5", "v4"]
    )
    def test_names_from_another_wrapper(self, toy, engine, trunk):
        adapter = Merged(toy, "ms_swift").add("model.layers.1.self_attn.o_proj")
        adapter.saved.rename(r"model\.(?=layers)", trunk)
        assert_matches_peft(engine, [adapter.case(f"wrapped_{trunk}")])

    def test_the_router_alone(self, toy, engine):
        adapter = Merged(toy, "tinker").silence_experts()
        for layer in LAYERS:
            adapter.add(f"{layer}.mlp.gate", strength=1)
        assert_matches_peft(engine, [adapter.case("router"), toy.case(None)])

    def test_the_head_needs_no_flag(self, toy, engine):
        assert_matches_peft(engine, head_cases(toy))

    def test_copies_of_the_embeddings_cut_to_the_tokenizer(self, toy, engine):
        adapter = Merged(toy, "tinker")
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            cut = adapter.model.get_parameter(name).detach()[:-3]
            adapter.saved.tensors[PREFIX + name] = cut.clone()
        assert_matches_peft(engine, [adapter.case("cut")])

    def test_a_projection_trained_whole_where_the_host_has_slices(self, toy, engine):
        adapter = Merged(toy, "tinker").silence_experts()
        adapter.add_fused_qkv("model.layers.0.self_attn.qkv_proj", "model.layers.0.self_attn")
        assert_matches_peft(engine, [adapter.case("qkv")])

    @pytest.mark.parametrize(
        ("key", "change", "words"),
        [
            ("model.embed_tokens.base_layer.weight", lambda w: w.repeat(2, 1), "maps 64 to 128"),
            ("model.layers.0.self_attn.k_proj.lora_B.weight", lambda b: b[:-1], "128 to 63"),
            ("model.layers.0.self_attn.k_proj.lora_A.weight", lambda a: a.repeat(1, 2), "256 to"),
        ],
    )
    def test_linear_weights_of_another_model(self, toy, engine, tmp_path, key, change, words):
        adapter = Merged(toy, "tinker").add("model.embed_tokens")
        saved = adapter.add("model.layers.0.self_attn.k_proj").saved
        saved.tensors[PREFIX + key] = change(saved.tensors[PREFIX + key]).contiguous()
        with pytest.raises(EngineError, match=words):
            engine.add(tmp_path.name, saved.write(tmp_path))


def head_cases(toy):
    """Prompts long enough to take several steps, beside adapters with no head and the base."""
    head = Merged(toy, "tinker").silence_experts().add("model.unembed_tokens", "lm_head")
    both = Merged(toy, "tinker").add("lm_head").case("head_and_experts")
    return [toy.case(None), head.case("head", length=40), toy.case("fused"), both]


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("qwen3_moe", "interpret"),
        pytest.param("gpt_oss", "torch", marks=pytest.mark.full_matrix),
        pytest.param("glm4_moe", "torch", marks=pytest.mark.full_matrix),
        pytest.param("qwen3_moe", "gpu", marks=pytest.mark.gpu),
    ],
)
def test_the_embedding_beside_the_head(toys, start, family, mode):
    toy = toys(family)
    head = Merged(toy, "tinker").silence_experts().add("model.unembed_tokens", "lm_head")
    embedding = Merged(toy, "tinker").silence_experts().add("model.embed_tokens")
    cases = [head.case("head"), embedding.case("embedding")]
    # With the flag, the host makes layers of its own for both, which must give way to ours.
    options = {"enable_lora_embedding_modules": True} if since("0.35") else {}
    with start(toy, mode, **options) as engine:
        assert_matches_peft(engine, cases)
        engine.call("on_workers", worker_probes.host_metadata_updates)
        assert_matches_peft(engine, [toy.case("fused"), cases[0]])
        assert engine.call("on_workers", worker_probes.host_metadata_updates) == [0]
        assert_matches_peft(engine, [toy.case("fused"), *cases])


def test_gpt_oss(toys, start):
    toy = toys("gpt_oss")
    tinker = Merged(toy, "tinker").add(
        "model.layers.0.attn.v_proj", f"{LAYERS[0]}.self_attn.v_proj"
    )
    router = Merged(toy, "tinker").silence_experts().add(f"{LAYERS[0]}.mlp.router", strength=1)
    swift = Merged(toy, "ms_swift_gate_up")
    swift.saved.config["moelora_gate_up_rows"] = "gate_first"
    cases = [swift.case(), *(Merged(toy, name).case() for name in ("unsloth_4bit", "bridge_0.6"))]
    with start(toy, "torch") as engine:
        assert_matches_peft(engine, [*cases, tinker.case()])
        assert_matches_peft(engine, head_cases(toy))
        if since("0.19"):
            assert_matches_peft(engine, [router.case("router"), toy.case(None)])
        else:  # the host's router is a plain torch layer
            assert "vLLM has no LoRA for that layer" in engine.outcomes([router.case("router")])[0]


@pytest.mark.parametrize("mode", ["torch", GPU])
def test_the_shared_experts_gate(toys, start, mode):
    toy = toys("qwen2_moe")
    gate, router = (Merged(toy, "tinker").silence_experts() for _ in range(2))
    for layer in LAYERS:
        gate.add(f"{layer}.mlp.shared_expert_gate", strength=3)
        router.add(f"{layer}.mlp.gate", strength=2)
    with start(toy, mode) as engine:
        assert_matches_peft(engine, [gate.case("shared_gate"), router.case("router")])


def test_granite_as_transformers_4_named_it(toys, start):
    toy, block = toys("granitemoe"), "model.layers.{}.block_sparse_moe"
    experts, router = Merged(toy, "nemo_swapped", block), Merged(toy, "tinker").silence_experts()
    experts.saved.rename(r"experts\.base_layer", "input_linear").rename("experts", "output_linear")
    for layer in range(2):
        own = f"{block.format(layer)}.router"
        router.add(f"{own}.layer", own, strength=2)
    with start(toy, "torch") as engine:
        assert_matches_peft(engine, [experts.case(), router.case("router")])
