"""Every trainer's layout reads back to the deltas that were trained, or is called ambiguous."""

import re
from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from reading_back import Loaded
from trainers import (
    AUTOMODEL_FIELDS,
    BRIDGE_FIELDS,
    MIXTRAL_NAMES,
    TRAINERS,
    UNSLOTH_FIELDS,
    Base,
    bridge_stacked,
    fused,
    nested_marker,
    per_expert,
    swift_gate_up,
    train,
    trained_by,
)

from moelora_plugin.adapters.ranks import RankLimits, check_expert_ranks
from moelora_plugin.errors import AdapterError

BASE = Base()
UNVERSIONED = {"bridge_0.6", "bridge_0.8", "nemo_swapped"}
# On a model that interleaves gate and up, these files do not show their order.
UNMARKED_ROWS = {
    "ms_swift_gate_up": "gate_first",
    "bridge_stacked": "interleaved",
    "nemo_swapped": "interleaved",
}


@pytest.mark.parametrize("trainer", TRAINERS)
def test_each_trainers_file(tmp_path, trainer):
    trained, saved = trained_by(trainer, BASE)
    loaded = Loaded(BASE, saved.write(tmp_path))
    loaded.assert_deltas(trained.deltas())
    assert len(loaded.findings.layouts) == 1
    assert not loaded.findings.warnings


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    trainer=st.sampled_from(list(TRAINERS)),
    family=st.sampled_from(["qwen3_moe", "mixtral", "gpt_oss", "llama4_text", "nemotron_h"]),
    experts=st.integers(1, 5),
    # Small, so that square projections, and a hidden size of twice the width, are common.
    hidden=st.sampled_from([3, 4, 6, 8]),
    width=st.sampled_from([3, 4, 6]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    seed=st.integers(0, 2**20),
)
def test_any_adapter_in_any_layout(trainer, family, experts, hidden, width, dtype, seed):
    assume(trainer != "unsloth_4bit" or family != "nemotron_h")
    assume(trainer != "unsloth_unmarked" or family in ("qwen3_moe", "mixtral"))
    base = Base(experts, hidden, width, family, layers=3)
    trained, saved = trained_by(trainer, base, seed, partial=True, dtype=dtype)
    if family == "gpt_oss" and trainer in UNMARKED_ROWS:
        saved.config["moelora_gate_up_rows"] = UNMARKED_ROWS[trainer]
    try:
        loaded = Loaded(base, saved)
    except AdapterError as error:
        # Only where the shapes say nothing, and the config too little.
        assert hidden in (width, 2 * width) or not base.gated
        assert "moelora_orientation" in str(error) and trainer in UNVERSIONED
        is_swapped = trainer != "bridge_0.8"
        saved.config["moelora_orientation"] = "swapped" if is_swapped else "straight"
        loaded = Loaded(base, saved)
    loaded.assert_deltas(trained.deltas())


def test_layouts_may_differ_between_layers():
    mixed, expected = None, {}
    for layer, trainer in enumerate(["tinker", "axolotl"]):
        trained = train(BASE, **TRAINERS[trainer][0])
        trained.factors = {key: pair for key, pair in trained.factors.items() if key[0] == layer}
        saved = TRAINERS[trainer][1](trained)
        saved.tensors |= mixed.tensors if mixed else {}
        mixed, expected = saved, expected | trained.deltas()
    Loaded(BASE, mixed).assert_deltas(expected)


@pytest.mark.parametrize(
    "block",
    [
        "model.layers.{}.block_sparse_moe",
        "model.layers.{}.feed_forward",
        "model.language_model.layers.{}.mlp",
        "language_model.model.layers.{}.mlp",
        "layers.{}.mlp",
    ],
)
def test_block_names_across_versions_and_wrappers(block):
    trained = train(replace(BASE, block=block))
    Loaded(BASE, per_expert(trained, MIXTRAL_NAMES)).assert_deltas(trained.deltas())


def test_older_granite_names_its_parameters():
    trained = train(replace(BASE, block="model.layers.{}.block_sparse_moe"), 3, one_a=True)
    saved = fused(trained, swapped=True, peft_version="0.18.0")
    saved.rename(r"experts\.base_layer", "input_linear").rename("experts", "output_linear")
    Loaded(BASE, saved).assert_deltas(trained.deltas())


@pytest.mark.parametrize(
    ("pattern", "spelling"), [("^base_model.model.", ""), ("weight$", "default.weight")]
)
def test_keys_of_a_state_dict(pattern, spelling):
    trained, saved = trained_by("axolotl", BASE)
    Loaded(BASE, saved.rename(pattern, spelling)).assert_deltas(trained.deltas())


class TestPacking:
    """Grouped and rank-major B have the same shapes."""

    trained = train(BASE, one_a=True)

    @pytest.mark.parametrize("swapped", [False, True])
    def test_an_unsigned_file_is_refused_until_the_field_says(self, swapped):
        saved = fused(self.trained, grouped=True, swapped=swapped)
        with pytest.raises(AdapterError, match=r"which trainer.*moelora_b_packing"):
            Loaded(BASE, saved)
        saved.config["moelora_b_packing"] = "grouped_by_expert"
        Loaded(BASE, saved).assert_deltas(self.trained.deltas())
        saved.config["moelora_b_packing"] = "rank_major"
        assert Loaded(BASE, saved).distance(self.trained.deltas()) > 0.5

    @pytest.mark.parametrize("fields", [BRIDGE_FIELDS, AUTOMODEL_FIELDS])
    def test_a_config_with_more_than_an_exporter_writes_is_not_its(self, fields):
        saved = fused(self.trained, swapped=True, layers_to_transform=None, **fields)
        with pytest.raises(AdapterError, match="which trainer"):
            Loaded(BASE, saved)

    def test_unsloths_marker_for_a_parameter_comes_first(self):
        saved = fused(self.trained, grouped=True, lora_B_layout="rank_major")
        straight = fused(self.trained)
        saved.tensors |= {k: v for k, v in straight.tensors.items() if "base_layer" not in k}
        entries = {"mlp.experts.gate_up_proj": {"lora_B_layout": "grouped_by_expert"}}
        saved.config["unsloth_fused_expert_lora"] = {"parameters": entries}
        Loaded(BASE, saved).assert_deltas(self.trained.deltas())

    @pytest.mark.parametrize("packing", ["rank_major", "grouped_by_expert"])
    @pytest.mark.parametrize("kept", ["parameters", "lora_B_layout"])
    def test_unsloths_marker_inside_auto_mapping(self, packing, kept):
        fields, is_grouped = nested_marker(packing), packing != "rank_major"
        details = fields["auto_mapping"]["unsloth_fused_expert_lora"]
        fields["auto_mapping"]["unsloth_fused_expert_lora"] = {kept: details[kept]}
        saved = fused(self.trained, grouped=is_grouped, peft_version="0.22", **fields)
        Loaded(BASE, saved).assert_deltas(self.trained.deltas())
        # The outer marker comes first.
        saved.config["lora_B_layout"] = "rank_major" if is_grouped else "grouped_by_expert"
        assert Loaded(BASE, saved).distance(self.trained.deltas()) > 0.5

    @pytest.mark.parametrize(
        ("change", "words"),
        [
            ({"lora_A_layout": "rank_major"}, "lora_A_layout"),
            ({"parameters": {"down_proj": {"lora_B_layout": "mixed"}}}, "mixed"),
            ({"parameters": {}, "lora_B_layout": None}, "markers leave"),
        ],
    )
    def test_a_marker_that_settles_nothing(self, change, words):
        fields = nested_marker("rank_major")
        fields["auto_mapping"]["unsloth_fused_expert_lora"] |= change
        with pytest.raises(AdapterError, match=words):
            Loaded(BASE, fused(self.trained, peft_version="0.22", **fields))

    @pytest.mark.parametrize("family", ["gpt_oss", "mixtral", "qwen3_5_moe_text"])
    def test_unmarked_unsloth_is_grouped_where_its_own_loader_says_so(self, family):
        trained = train(base := replace(BASE, family=family), one_a=True)
        saved = fused(trained, grouped=True, peft_version="0.22", **UNSLOTH_FIELDS)
        Loaded(base, saved).assert_deltas(trained.deltas())

    @pytest.mark.parametrize(
        ("family", "version"),
        [
            ("olmoe", "0.22"),
            ("deepseek_v32", "0.22"),
            ("qwen3_omni_moe", "0.22"),
            ("qwen3_moe", "0.17.1"),
        ],
    )
    def test_unmarked_unsloth_is_ambiguous_elsewhere(self, family, version):
        saved = fused(self.trained, peft_version=version, **UNSLOTH_FIELDS)
        with pytest.raises(AdapterError, match=r"Unsloth.*moelora_b_packing"):
            Loaded(replace(BASE, family=family), saved)

    @pytest.mark.parametrize(
        "field",
        ["lora_B_layout", "moelora_b_packing", "moelora_orientation", "moelora_gate_up_rows"],
    )
    def test_an_unknown_value_is_refused(self, field):
        with pytest.raises(AdapterError, match=f"{field} = 'other'; it must be"):
            Loaded(BASE, fused(self.trained, peft_version="0.22", **{field: "other"}))


class TestRows:
    """GPT-OSS interleaves gate and up, and Megatron does not."""

    base = replace(BASE, family="gpt_oss")
    trained = train(base, one_a=True)

    @pytest.mark.parametrize("trainer", ["bridge_0.6", "bridge_0.8", "axolotl", "unsloth_4bit"])
    def test_the_writer_settles_the_order(self, trainer):
        Loaded(self.base, TRAINERS[trainer][1](self.trained)).assert_deltas(self.trained.deltas())

    @pytest.mark.parametrize("kind", ["per expert", "stacked", "shared", "flattened"])
    def test_other_files_are_refused_until_the_field_says(self, kind):
        trained = train(self.base, one_a=True, shared=True)
        if kind == "flattened":  # Bridge's stream, as SkyRL writes it
            saved = fused(trained, gate_first=True, **BRIDGE_FIELDS)
            del saved.config["target_parameters"]
        else:
            saved = bridge_stacked(trained, True) if kind == "stacked" else swift_gate_up(trained)
        if kind == "shared":
            for key in [key for key in saved.tensors if "gate_up_proj.lora_A" in key]:
                once = re.sub(r"experts\.\d+", "experts", key)
                saved.tensors[once] = saved.tensors.pop(key)[None]
        with pytest.raises(AdapterError, match=r"order of its rows.*moelora_gate_up_rows"):
            Loaded(self.base, saved)
        saved.config["moelora_gate_up_rows"] = "gate_first"
        Loaded(self.base, saved).assert_deltas(trained.deltas())
        saved.config["moelora_gate_up_rows"] = "interleaved"
        assert Loaded(self.base, saved).distance(trained.deltas()) > 0.5


class TestOrientation:
    @pytest.mark.parametrize(
        "fields",
        [
            {"peft_version": "0.19.1.dev0@abc"},
            {"peft_version": "UNKNOWN", "megatron_core": "megatron.core"},
            {"arrow_config": None, "megatron_core": "megatron.core"},
        ],
        ids=["between releases", "unreadable", "removed"],
    )
    def test_a_version_in_doubt_settles_no_square_projection(self, fields):
        trained = train(base := replace(BASE, width=BASE.hidden), one_a=True)
        trained.factors = {key: pair for key, pair in trained.factors.items() if "down" in key}
        saved = fused(trained, **fields)
        with pytest.raises(AdapterError, match="moelora_orientation"):
            Loaded(base, saved)
        saved.config["moelora_orientation"] = "straight"
        Loaded(base, saved).assert_deltas(trained.deltas())

    def test_an_override_cannot_contradict_the_shapes(self):
        with pytest.raises(AdapterError, match=r"does not fit.*moelora_orientation"):
            Loaded(BASE, fused(train(BASE, one_a=True), moelora_orientation="swapped"))

    def test_reversed_nesting_is_told_from_the_sizes(self):
        trained, saved = trained_by("axolotl", BASE)
        Loaded(BASE, reverse_nesting(saved)).assert_deltas(trained.deltas())

    def test_without_a_gate_nesting_and_version_must_agree(self):
        base = replace(BASE, family="nemotron_h")
        trained, saved = trained_by("axolotl", base)
        with pytest.raises(AdapterError, match="moelora_orientation"):
            Loaded(base, reverse_nesting(saved))
        saved.config["moelora_orientation"] = "straight"
        Loaded(base, saved).assert_deltas(trained.deltas())

    @pytest.mark.parametrize("is_reversed", [False, True])
    def test_nesting_alone_settles_nothing_where_stacks_may_be_transposed(self, is_reversed):
        base = replace(BASE, family="nemotron_h", may_be_saved_inputs_first=True)
        trained, saved = trained_by("axolotl", base)
        saved = reverse_nesting(saved) if is_reversed else saved
        with pytest.raises(AdapterError, match="moelora_orientation"):
            Loaded(base, saved)
        saved.config["moelora_orientation"] = "straight"
        Loaded(base, saved).assert_deltas(trained.deltas())


def reverse_nesting(saved):
    saved.rename(r"experts\.base_layer\.lora", "inner").rename(r"experts\.lora", "outer")
    return saved.rename("inner", "experts.lora").rename("outer", "experts.base_layer.lora")


class TestCopies:
    @pytest.mark.parametrize(
        ("copied", "compact"), [("tinker_converted", "tinker"), ("ms_swift", "axolotl")]
    )
    def test_copies_are_stored_once(self, copied, compact):
        (_, large), (_, small) = trained_by(copied, BASE), trained_by(compact, BASE)
        distinct = sum(tensor.nbytes for tensor in small.tensors.values())
        assert Loaded(BASE, large).packed.nbytes == distinct
        assert distinct < sum(tensor.nbytes for tensor in large.tensors.values())

    @pytest.mark.parametrize("trainer", ["ms_swift", "bridge_0.6"])
    def test_the_experts_of_one_parallel_rank_share_an_adapter(self, trainer):
        trained = train(BASE, one_a=True)
        whole = Loaded(BASE, TRAINERS[trainer][1](trained)).packed.nbytes
        for layer, expert, name in trained.factors:
            trained.factors[layer, expert, name] = trained.factors[layer, expert % 2, name]
        loaded = Loaded(BASE, TRAINERS[trainer][1](trained))
        loaded.assert_deltas(trained.deltas())
        assert loaded.packed.nbytes == whole // 2

    def test_factors_that_differ_in_one_value_stay_apart(self):
        trained = train(BASE, shared=True)
        for expert in (1, 2):
            a, b = trained.factors[0, expert, "up"]
            trained.factors[0, expert, "up"] = (
                a.index_put((torch.tensor(-1),) * 2, torch.tensor(9.0)),
                b,
            )
        loaded = Loaded(BASE, per_expert(trained))
        loaded.assert_deltas(trained.deltas())
        offsets = loaded.packed.table[: BASE.experts, 1, 0].tolist()
        assert offsets[0] == offsets[3] != offsets[1] == offsets[2]

    @pytest.mark.parametrize(("trainer", "loads"), [("ms_swift", True), ("tinker", False)])
    def test_only_one_a_for_gate_and_up_may_have_twice_the_rank(self, trainer, loads):
        trained, saved = trained_by(trainer, BASE)
        layer = Loaded(BASE, saved).adapter.experts["layers.0.mlp"]
        first = [factors for factors in layer if factors.target.name != "DOWN"]
        limits = RankLimits(trained.rank - 1, trained.rank)
        if loads:
            check_expert_ranks(first, limits, "max_lora_rank")
        with pytest.raises(AdapterError, match="--max-lora-rank"):
            check_expert_ranks(layer if loads else first, limits, "max_lora_rank")
