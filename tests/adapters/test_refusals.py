"""What is not plain LoRA for this model is refused, by name."""

import random
import re
import time
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reading_back import Loaded
from trainers import PREFIX, TRAINERS, Base, trained_by

from moelora_plugin.adapters.config.patterns import MAX_SECONDS, Patterns
from moelora_plugin.errors import AdapterError

BASE = Base()
Q_PROJ = f"{PREFIX}model.layers.0.self_attn.q_proj"
each_trainer = pytest.mark.parametrize("trainer", TRAINERS)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("peft_type", "LOHA"),
        ("use_dora", True),
        ("lora_bias", True),
        ("bias", "some"),
        ("trainable_token_indices", [5]),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "loftq"),
        ("init_lora_weights", "lora_ga"),
        ("init_lora_weights", "a_later_method"),
        ("init_lora_weights", {"pissa": 4}),
        ("peft_type", "A_LATER_METHOD"),
        ("lora_alpha", 0),
        ("lora_scale", 2.0),
        ("use_a_later_method", True),
        ("a_later_config", {"blocks": 2}),
        ("moelora_packing", "rank_major"),
        ("alora_invocation_tokens", [1]),
        ("layer_replication", [[0, 1]]),
        ("use_qalora", True),
        ("use_bdlora", {"nblocks": 2}),
        ("moelora_expert_scale", "own"),
        ("r", "8"),
        ("r", None),
        ("lora_alpha", float("nan")),
        ("lora_alpha", 10**400),
        ("use_rslora", "false"),
        ("rank_pattern", {"(": 2}),
        ("alpha_pattern", {"up_proj": None}),
        ("target_parameters", 3),
    ],
    ids=lambda value: str(value)[:20],
)
def test_config_fields(field, value):
    _, saved = trained_by("axolotl", BASE)
    saved.config[field] = value
    with pytest.raises(AdapterError, match=field):
        Loaded(BASE, saved)


@pytest.mark.parametrize(
    "key",
    [
        f"{Q_PROJ}.lora_magnitude_vector",
        f"{Q_PROJ}.lora_B.bias",
        f"{Q_PROJ}.base_layer.bias",
        f"{Q_PROJ}.lora_A.weight",
        f"{Q_PROJ}.lora_A.other_adapter.weight",
        f"{PREFIX}model.layers.0.mlp.gate.weight",
        f"{PREFIX}model.layers.0.mlp.experts.9.up_proj.lora_B.weight",
    ],
)
def test_a_stray_tensor(key):
    _, saved = trained_by("axolotl", BASE)
    saved.tensors[key] = torch.ones(3, 3)
    with pytest.raises(
        AdapterError, match=re.split(r"\.(?:lora|base|weight)", key[len(PREFIX) :])[0]
    ):
        Loaded(BASE, saved)


@pytest.mark.parametrize("suffix", ["lora_a.weight", "lora_b", "lora_down.weight", "up_lora_a"])
def test_factors_under_another_trainers_names(suffix):
    _, saved = trained_by("axolotl", BASE)
    saved.tensors[f"decoder.layers.0.attn.{suffix}"] = torch.ones(3, 3)
    with pytest.raises(AdapterError, match="is a LoRA factor under a name that"):
        Loaded(BASE, saved)


@each_trainer
@pytest.mark.parametrize(
    "change", [{"experts": 3}, {"hidden": 25}, {"width": 9}, {"layers": 1}], ids=str
)
def test_another_base_model(trainer, change):
    _, saved = trained_by(trainer, BASE)
    with pytest.raises(AdapterError, match="base model"):
        Loaded(replace(BASE, **change), saved)


@pytest.mark.parametrize("module", ["model.layers.0.mlp.gate", "lm_head"])
def test_a_module_trained_whole(module):
    trained, saved = trained_by("axolotl", BASE)
    saved.config["modules_to_save"] = [module.rpartition(".")[2]]
    Loaded(BASE, saved).assert_deltas(trained.deltas())  # the model had no such module
    saved.tensors[f"{PREFIX}{module}.weight"] = torch.ones(3, 3)
    with pytest.raises(AdapterError, match=f"{module}.*whole weight"):
        Loaded(BASE, saved)


@each_trainer
def test_a_wrong_prefix(trainer):
    with pytest.raises(AdapterError, match=r"transformer\.layers\.0"):
        Loaded(BASE, trained_by(trainer, BASE)[1].rename(r"model\.layers", "transformer.layers"))


@each_trainer
def test_a_config_of_another_rank(trainer):
    _, saved = trained_by(trainer, BASE)
    saved.config["r"] += 7  # no multiple of the rank, which would be SkyRL's way
    with pytest.raises(AdapterError, match="scale is unknown"):
        Loaded(BASE, saved)


@pytest.mark.parametrize("trainer", ["ms_swift", "nemo_swapped", "tinker"])
@pytest.mark.parametrize("rslora", [False, True])
def test_the_remedies_for_a_lowered_expert_rank(trainer, rslora):
    trained, saved = trained_by(trainer, BASE)
    trained.rslora = saved.config["use_rslora"] = rslora
    saved.config["r"] *= 4
    with pytest.raises(AdapterError, match=r"scale is unknown.*moelora_expert_scale"):
        Loaded(BASE, saved)
    saved.config["moelora_expert_scale"] = "own_rank"
    Loaded(BASE, saved).assert_deltas(trained.deltas())
    saved.config["moelora_expert_scale"] = "config_rank"
    trained.alpha /= 2 if rslora else 4
    Loaded(BASE, saved).assert_deltas(trained.deltas())


@each_trainer
def test_factors_that_a_sharded_run_did_not_gather(trainer):
    _, saved = trained_by(trainer, BASE)
    saved.add("model.layers.0.self_attn.q_proj", torch.empty(0), torch.empty(0))
    with pytest.raises(AdapterError, match="q_proj' are empty"):
        Loaded(BASE, saved)


def test_an_empty_w3_stands_only_for_a_missing_gate():
    _, saved = trained_by("tinker", BASE)
    saved.add("model.layers.0.mlp.experts.w3", torch.empty(0), torch.empty(0))
    with pytest.raises(AdapterError, match="w3' are empty"):
        Loaded(BASE, saved)


@each_trainer
@pytest.mark.parametrize(("value", "words"), [(torch.nan, "NaN"), (-1e6, "too large.*bfloat16")])
def test_one_bad_value_anywhere(trainer, value, words):
    _, saved = trained_by(trainer, BASE)
    saved.add("lm_head", torch.ones(saved.config["r"], 24), torch.ones(30, saved.config["r"]))
    pick = random.Random(trainer)
    for key in [*pick.sample(sorted(saved.tensors), 4), f"{PREFIX}lm_head.lora_B.weight"]:
        values = saved.tensors[key].view(-1)
        index = pick.randrange(len(values))
        kept, values[index] = float(values[index]), value
        layer = re.escape(".".join(key.removeprefix(PREFIX).split(".")[:3]).split(".lora")[0])
        with pytest.raises(AdapterError, match=f"{layer}.*{words}"):
            Loaded(BASE, saved, torch.float16)
        values[index] = kept


def test_the_expert_with_a_bad_value_is_named():
    _, saved = trained_by("ms_swift", BASE)
    name = "model.layers.1.mlp.experts.2.down_proj.lora_B"
    saved.tensors[f"{PREFIX}{name}.weight"][0, 0] = torch.inf
    with pytest.raises(AdapterError, match=name):
        Loaded(BASE, saved)


def test_two_layouts_for_one_weight():
    _, saved = trained_by("axolotl", BASE)
    saved.tensors |= trained_by("ms_swift", BASE)[1].tensors
    with pytest.raises(AdapterError, match="both adapt the same weight"):
        Loaded(BASE, saved)


@pytest.mark.parametrize(
    "key",
    [
        r"(.*.*.*)*(.|..)*(\1\2)+x",
        "((a{999}){999}){999}",
        "(" * 3000 + ")" * 3000,
        "a" * 5_000_000 + "!",
    ],
    ids=["backtracks", "unrolls", "nests", "huge"],
)
def test_a_pattern_cannot_hang_the_loader(key):
    _, saved = trained_by("ms_swift", BASE)
    saved.config["alpha_pattern"] = {key: 3}
    start = time.process_time()
    with pytest.raises(AdapterError, match="alpha_pattern key"):
        Loaded(BASE, saved)
    assert time.process_time() - start < 2 * MAX_SECONDS


_WORDS = st.sampled_from(["layers", "1", "11", "up_proj", "up", "proj"])
_NAMES = st.lists(_WORDS, min_size=1, max_size=4)
_KEYS = st.tuples(st.sampled_from(["", "^", ".*"]), st.sampled_from([".", r"\.", "_"]), _NAMES)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(keys=st.lists(_KEYS, max_size=30), name=_NAMES)
def test_patterns_match_as_in_peft(keys, name):
    from peft.utils.other import get_pattern_key

    values = {start + dot.join(words): index for index, (start, dot, words) in enumerate(keys)}
    name = ".".join(name)
    assert Patterns("", values).get(name, -1) == values.get(get_pattern_key(values, name), -1)


def test_many_modules_do_not_use_up_the_time_for_patterns(monkeypatch):
    monkeypatch.setattr("moelora_plugin.adapters.config.patterns.MAX_SECONDS", 0.02)
    patterns = Patterns("rank_pattern", {r"\d+\.gate_proj": 1, r"\d+\.up_proj": 2})
    assert {patterns.get(f"mlp.experts.{n}.up_proj", 0) for n in range(20_000)} == {2}
