"""Factors outside the routed experts, and the whole weights that come with them."""

import pytest
import torch
from reading_back import VOCABULARY, Loaded, Model
from trainers import PREFIX, Base, Saved, Trained

from moelora_kernels.table import entry_factors
from moelora_plugin.adapters.base_model import LinearLayer
from moelora_plugin.adapters.loading import read_adapter
from moelora_plugin.adapters.module_names import by_standard_name, standard_name
from moelora_plugin.adapters.ranks import check_ranks
from moelora_plugin.adapters.shards.linear_shard import LinearShard, Slice
from moelora_plugin.adapters.shards.packing import pack
from moelora_plugin.errors import AdapterError

BASE, RANK, ALPHA = Base(), 3, 6


@pytest.fixture
def saved():
    torch.manual_seed(0)
    return Saved(Trained(BASE, RANK, ALPHA, rslora=False))


def add(saved, module, outputs, a=None):
    """Returns the module's delta."""
    a, b = torch.randn(RANK, BASE.hidden) if a is None else a, torch.randn(outputs, RANK)
    saved.add(module, a, b)
    return (ALPHA / RANK * b @ a).double()


def assert_only_delta(saved, name, expected):
    torch.testing.assert_close(Loaded(BASE, saved).linears, {name: expected}, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("module", "name", "outputs"),
    [
        ("model.unembed_tokens", "lm_head", VOCABULARY),
        ("model.layers.0.attn.q_proj", "layers.0.self_attn.q_proj", 16),
        ("model.language_model.layers.0.self_attn.q_proj", "layers.0.self_attn.q_proj", 16),
        ("model.layers.0.block_sparse_moe.router.layer", "layers.0.mlp.gate", BASE.experts),
        ("layers.0.mlp.router", "layers.0.mlp.gate", BASE.experts),
    ],
)
def test_other_spellings(saved, module, name, outputs):
    assert_only_delta(saved, name, add(saved, module, outputs))


def test_a_targeted_parameters_patterns_match_its_path(saved):
    delta = add(saved, "model.layers.0.mlp.gate", BASE.experts)
    saved.config |= {"target_parameters": ["gate.weight"], "alpha_pattern": {"gate.weight": 18}}
    assert_only_delta(saved, "layers.0.mlp.gate", 3 * delta)


@pytest.mark.parametrize("a", [None, torch.ones(RANK, BASE.hidden)], ids=["own A", "one A"])
def test_tinkers_split_linear_attention(saved, a):
    parts = [
        add(saved, f"model.layers.0.linear_attn.in_proj_{part}", rows, a)
        for part, rows in (("q", 4), ("k", 4), ("v", 12))
    ]
    assert_only_delta(saved, "layers.0.linear_attn.in_proj_qkv", torch.cat(parts))
    (factors,) = Loaded(BASE, saved).adapter.linears.values()
    assert factors.rank == (3 * RANK if a is None else RANK)


def test_split_parts_keep_their_rank_where_the_host_has_a_slice_for_each(saved):
    block, sizes = "model.layers.0.linear_attn", (4, 4, 12, 6)
    parts = [add(saved, f"{block}.in_proj_{p}", n) for p, n in zip("qkv", sizes, strict=False)]
    model, name = Model(BASE), "layers.0.linear_attn.in_proj_qkv"
    model.linears[name] = LinearLayer(name, BASE.hidden, None, slices=sizes)
    adapter = read_adapter(saved.config, saved.tensors, model)
    check_ranks(adapter, RANK, None)
    slices = tuple(Slice(size, range(size)) for size in sizes)
    shard = LinearShard(range(BASE.hidden), slices, (name, "z"), torch.float32)
    packed = pack({}, {"qkvz": shard}, torch.float32, linears=adapter.linears)
    for entry, expected in zip(packed.table[0], parts, strict=True):
        a, b, scale = entry_factors(packed.data, entry, BASE.hidden, len(expected))
        assert len(a) == RANK
        torch.testing.assert_close(scale * b.T @ a, expected.float())


@pytest.mark.parametrize("rows", [VOCABULARY - 1, VOCABULARY - 2, VOCABULARY + 1])
def test_a_head_may_lack_only_the_last_few_tokens(saved, rows):
    delta = add(saved, "lm_head", rows)
    if rows == VOCABULARY - 1:
        assert_only_delta(saved, "lm_head", torch.cat([delta, 0 * delta[:1]]))
    else:
        with pytest.raises(AdapterError, match=f"to {rows}, but"):
            Loaded(BASE, saved)


def test_tinkers_split_mamba_leaves_the_last_rows_alone(saved):
    x, gate = (add(saved, f"backbone.layers.0.mixer.{part}_proj", 8) for part in ("x", "gate"))
    assert_only_delta(saved, "layers.0.mixer.in_proj", torch.cat([gate, x, 0 * x[:4]]))


def test_one_part_of_a_split_projection_is_named(saved):
    add(saved, "model.layers.0.linear_attn.in_proj_k", 4)
    with pytest.raises(AdapterError, match="in_proj_k"):
        Loaded(BASE, saved)


def test_a_saved_embedding_is_served_only_if_it_is_not_the_base_models(saved):
    a, b = torch.randn(RANK, VOCABULARY), torch.randn(BASE.hidden, RANK)
    module, embedding = f"{PREFIX}model.embed_tokens", Model(BASE).embedding
    saved.tensors = {
        f"{module}.lora_embedding_A": a,
        f"{module}.lora_embedding_B": b,
        f"{module}.base_layer.weight": embedding,
    }
    assert_only_delta(saved, "embed_tokens", (ALPHA / RANK * b @ a).double())
    assert not Loaded(BASE, saved).adapter.linears["embed_tokens"].extras.kinds
    embedding[-1] = 0
    assert Loaded(BASE, saved).adapter.linears["embed_tokens"].extras.weight is embedding


def test_draft_layers_are_set_aside_whatever_the_model(saved):
    delta = add(saved, "model.layers.0.self_attn.q_proj", 16)
    add(saved, "mtp.layers.0.self_attn.q_proj", 16)
    add(saved, "mtp.layers.0.mlp.experts.0.up_proj", BASE.width)
    assert_only_delta(saved, "layers.0.self_attn.q_proj", delta)
    excluded = ["mtp.layers.0.mlp.experts", "mtp.layers.0.self_attn.q_proj"]
    assert Loaded(BASE, saved).adapter.excluded == excluded


def test_hy_v3s_shared_experts_have_two_names():
    ours, theirs = (f"model.layers.1.mlp.{one}.up_proj" for one in ("shared_mlp", "shared_experts"))
    assert by_standard_name([ours])[standard_name(theirs)] == ours
