"""What PEFT trains beside LoRA pairs, through real vLLM against PEFT."""

import copy
import shutil

import pytest
import torch
import worker_probes
from hosts import GPU, needs
from launching import FORKED_RANKS, PREFIX_CACHING
from offline import EngineError
from parity import assert_matches_peft, matches
from safetensors.torch import load_file, save_file
from toy_adapters import EXTRAS
from trainers import PREFIX

from moelora_patches.vllm.versions.release import since

EVERY_KIND = [name for name in EXTRAS if not name.startswith(("kv_b", "final"))]
ROOMY = {"max_loras": 16, "max_num_seqs": 18, "max_num_batched_tokens": 64}
WITH_NORMS = {"MOELORA_NORMS": "1"}
Q_PROJ = "model.layers.0.self_attn.q_proj"


def served(toy, names):
    has_router = toy.family != "gpt_oss-normed" or since("0.19")
    return [
        one for one in names if has_router or one not in ("dora_head", "biases", "whole_router")
    ]


def mixed(toy, names=EVERY_KIND):
    return [toy.case(name) for name in (None, "fused_with_attention", *served(toy, names))]


def with_tensors(toy, name, adapter, changes, model=None):
    """A copy of `adapter`, with `changes` to its file."""
    folder = shutil.copytree(toy.adapter_path(adapter), toy.folder / name)
    changes = {PREFIX + key: tensor.detach().clone() for key, tensor in changes.items()}
    file = folder / "adapter_model.safetensors"
    save_file(load_file(file) | changes, file)
    toy._models[name] = model or toy.model(adapter)
    return name


class TestOneRank:
    @pytest.fixture(scope="class", params=["torch", GPU])
    @classmethod
    def engine(cls, request, toys, start):
        variables = WITH_NORMS if request.param == "gpu" else {}
        with start(toys("gpt_oss-normed"), request.param, variables=variables, **ROOMY) as engine:
            yield engine

    @pytest.fixture
    def toy(self, toys):
        return toys("gpt_oss-normed")

    def test_every_kind_in_one_batch(self, toy, engine):
        assert_matches_peft(engine, mixed(toy))

    def test_copies_of_base_weights_change_nothing(self, toy, engine):
        weights = toy.model(None).state_dict()
        copies = {key: one for key, one in weights.items() if ".experts." not in key}
        name = with_tensors(toy, "with_copies", "fused", copies)
        assert_matches_peft(engine, [toy.case(name)])

    def test_a_copy_of_the_embedding_that_differs_is_served(self, toy, engine):
        model = copy.deepcopy(toy.model("fused"))
        weight = model.get_input_embeddings().weight
        weight.data[32:] = torch.randn_like(weight[32:])
        name = with_tensors(toy, "resized", "fused", {"model.embed_tokens.weight": weight}, model)
        assert_matches_peft(engine, [toy.case(name)])

    @pytest.mark.parametrize(
        ("key", "words"),
        [
            (f"{Q_PROJ}.weight", "whole weight.*only for routers"),
            ("model.layers.0.mlp.experts.down_proj", "is no LoRA factor"),
        ],
    )
    def test_other_changed_weights_are_refused(self, toy, engine, key, words):
        changed = toy.model(None).get_parameter(key).roll(1, 0)
        name = with_tensors(toy, f"changed_{key}", "fused", {key: changed})
        with pytest.raises(EngineError, match=words):
            engine.add(name, toy.adapter_path(name))
        assert_matches_peft(engine, [toy.case("dora")])

    def test_what_depends_on_base_weights_follows_a_sync(self, toy, engine):
        names = served(toy, ("dora", "biases", "whole_norms"))
        weights = toy.model(None).state_dict()
        assert_matches_peft(engine, mixed(toy, names))
        keys = f"{Q_PROJ}.weight", f"{Q_PROJ}.bias", "model.norm.weight"
        synced = {key: (weights[key].roll(1, 0) * 2) for key in keys}
        cases = []
        for name in names:
            model = copy.deepcopy(toy.model(name))
            for key, weight in model.named_parameters():
                own = key.removeprefix(PREFIX).replace(".base_layer.", ".")
                if own in synced and not weight.requires_grad:
                    weight.data = synced[own]
            cases.append(toy.case_against(model, name))
        engine.call("on_workers", worker_probes.load_base_weights, _as_lists(synced))
        try:
            engine.call("on_engine", "reset_prefix_cache")
            assert_matches_peft(engine, cases)
        finally:
            original = _as_lists({key: weights[key] for key in keys})
            engine.call("on_workers", worker_probes.load_base_weights, original)


def _as_lists(weights):
    return {key: weight.tolist() for key, weight in weights.items()}


def test_two_ranks(toys, start):
    toy, options = toys("gpt_oss-normed"), {"tensor_parallel_size": 2, "variables": FORKED_RANKS}
    with start(toy, "torch", **ROOMY | options | {"max_loras": 4}) as engine:
        assert_matches_peft(engine, mixed(toy))
        assert_matches_peft(engine, mixed(toy)[::-1])  # after each has left the pool


@pytest.mark.full_matrix
def test_fully_sharded(toys, start):
    toy, options = toys("gpt_oss-normed"), {"tensor_parallel_size": 2, "variables": FORKED_RANKS}
    with start(toy, "torch", fully_sharded_loras=True, **ROOMY | options) as engine:
        assert_matches_peft(engine, mixed(toy, [one for one in EVERY_KIND if "dora" not in one]))
        with pytest.raises(EngineError, match="DoRA, and --fully-sharded-loras"):
            engine.add("dora", toy.adapter_path("dora"))


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("torch", {}),
        pytest.param("interpret", {}, marks=pytest.mark.full_matrix),
        pytest.param("torch", {"pipeline_parallel_size": 2}, marks=pytest.mark.full_matrix),
        pytest.param("gpu", {}, marks=pytest.mark.gpu),
    ],
)
def test_tied_weights(toys, start, mode, options):
    toy = toys("qwen3_moe-tied")
    names = [*(one for one in EVERY_KIND if one != "biases"), "per_expert_dora"]
    variables = WITH_NORMS | {"MOELORA_EXPERT_DORA": "1"}
    with start(toy, mode, variables=variables, **ROOMY | options) as engine:
        assert_matches_peft(engine, mixed(toy, names))


@needs("0.35")
@pytest.mark.parametrize(
    ("family", "mode", "options"),
    [
        ("deepseek_v3", "torch", {}),
        pytest.param("deepseek_v3", "interpret", {}, marks=pytest.mark.full_matrix),
        pytest.param(
            "deepseek_v3",
            "torch",
            {"tensor_parallel_size": 2, "fully_sharded_loras": True},
            marks=pytest.mark.full_matrix,
        ),
        pytest.param(
            "deepseek_v3-whole", "gpu", {"attention_backend": "TRITON_MLA"}, marks=pytest.mark.gpu
        ),
    ],
)
def test_latent_attention(toys, start, family, mode, options):
    toy, names = toys(family), ["kv_b", None, "kv_b_and_others"]
    options = options | PREFIX_CACHING | {"max_num_batched_tokens": 32}
    variables = FORKED_RANKS | {"MOELORA_NORMS": "0", "MOELORA_EXPERT_DORA": "0"}
    with start(toy, mode, variables=variables, **options) as engine:
        with pytest.raises(EngineError, match="MOELORA_NORMS=1"):
            engine.add("norms", toy.adapter_path("final_norm"))
        with pytest.raises(EngineError, match="MOELORA_EXPERT_DORA=1"):
            engine.add("dora", toy.adapter_path("per_expert_sparse_dora"))
        assert_matches_peft(engine, [toy.case("kv_b")])  # a prefill, and then decoding
        # Prompts are cut into chunks, which share steps with each other and with decoding.
        cases = [
            toy.case("kv_b", 6),
            *(toy.case(name, 45) for name in names),
            toy.case("all_linear"),
        ]
        assert_matches_peft(engine, cases)
        # With no prompt logprobs, the cache gives each prompt's first two blocks.
        answers = engine.generate(cases, prompt_logprobs=None)
        assert all(map(matches, cases, answers))
        assert engine.call("cached_tokens")[1:4] == [32] * 3
