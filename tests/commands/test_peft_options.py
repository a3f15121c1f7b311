"""Each option of the installed PEFT is read as PEFT computes it, or is refused by name."""

import dataclasses
import json
import typing

import pytest
import tool_adapters as adapters
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from tool_models import assert_same_logits, save_config, tiny_model

from moelora_plugin.adapters.config import fields as config_fields
from moelora_plugin.adapters.config.peft_config import PeftConfig
from moelora_plugin.adapters.loading import read_adapter
from moelora_plugin.adapters.storage.files import read_saved
from moelora_plugin.commands.config_model import ConfigModel
from moelora_plugin.commands.verify.merging import merge
from moelora_plugin.errors import AdapterError

ATTENTION = {"target_modules": ["q_proj", "v_proj"], "target_parameters": None}
PLAIN = {"r": 4, "lora_alpha": 8}
FIELDS = {field.name: field for field in dataclasses.fields(LoraConfig)}


def as_read(model, folder):
    saved, base = read_saved(folder / "in"), ConfigModel(str(save_config(model, folder)))
    return merge(model, read_adapter(saved.fields, saved.tensors, base), base)


def test_every_field_of_peft_is_classified():
    assert FIELDS.keys() - config_fields.KNOWN_FIELDS == set()
    fields = dataclasses.asdict(LoraConfig())  # as verl and SkyRL save it
    PeftConfig(json.loads(json.dumps(fields)))


def test_every_initialisation_of_peft_is_classified():
    hint = typing.get_type_hints(LoraConfig)["init_lora_weights"]
    names = [name for part in typing.get_args(hint) for name in typing.get_args(part)]
    known = (*config_fields.PLAIN_INITS, *config_fields.BASE_CHANGING_INITS)
    assert "gaussian" in names
    assert [name for name in names if not name.startswith(known)] == []


@pytest.mark.parametrize(
    "options",
    [
        *({"init_lora_weights": name} for name in (False, *config_fields.PLAIN_INITS)),
        {"velora_config": {"num_groups": 4}},
        {"monteclora_config": {"num_samples": 2}},
        {"lora_dropout": 0.5, "fan_in_fan_out": True},
        {"layers_to_transform": [1], "layers_pattern": "layers", "exclude_modules": ["v_proj"]},
        {"lora_alpha": 0, "alpha_pattern": {"v_proj": 8}},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*eva_config")
def test_options_that_leave_plain_lora(tmp_path, options):
    names = options.keys() - FIELDS.keys()
    init = options.get("init_lora_weights")
    if names or (isinstance(init, str) and init not in str(FIELDS["init_lora_weights"].type)):
        pytest.skip("this PEFT lacks the option")
    is_tied = "ensure_weight_tying" in options
    model = tiny_model("qwen3_moe", is_tied)
    expected = adapters.peft_adapter(model, tmp_path / "in", **ATTENTION | options)
    assert_same_logits(as_read(tiny_model("qwen3_moe", is_tied), tmp_path), expected, model)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True, "target_modules": ["q_proj", "lm_head"], "use_rslora": True},
        {"lora_bias": True, "alpha_pattern": {"v_proj": 2}},
        {"bias": "all"},
        {"bias": "lora_only"},
        {"modules_to_save": ["mlp.gate", "input_layernorm", "model.norm"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"], "ensure_weight_tying": True},
        {"trainable_token_indices": [9, 2, 5]},
        {"trainable_token_indices": {"embed_tokens": [9, 2], "lm_head": [4]}},
    ],
    ids=str,
)
@pytest.mark.parametrize("with_copies", [False, True])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_more_than_pairs_is_read_and_converted(moelora, tmp_path, options, is_tied, with_copies):
    def base():
        return tiny_model("qwen2_moe", is_tied)

    expected = adapters.peft_adapter(base(), tmp_path / "in", **ATTENTION | options)
    for weight in expected.parameters():
        weight.data += weight.requires_grad * 0.1 * torch.randn_like(weight)
    expected.save_pretrained(tmp_path / "in", save_embedding_layers=with_copies)
    assert_same_logits(as_read(base(), tmp_path), expected, base())
    flags = "--to", "fused", "--model", tmp_path / "base"
    assert moelora("convert", tmp_path / "in", tmp_path / "out", *flags).status == 0
    assert_same_logits(adapters.load_with_peft(base(), tmp_path / "out"), expected, base())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"use_dora": False}, "use_dora = false.*has a tensor"),
        ({"use_dora": "true"}, "use_dora.*true or false"),
        ({"lora_bias": True}, "lora_bias = true.*has no tensor"),
        ({"trainable_token_indices": [1]}, "rows for 1 tokens"),
        ({"trainable_token_indices": [1, 1]}, "each once"),
        ({"trainable_token_indices": [1, -2]}, "token ids"),
        ({"trainable_token_indices": [1, 10**6]}, "row for token 1000000"),
        ({"trainable_token_indices": {"lm_head": [1, 2]}}, "names no rows"),
        ({"trainable_token_indices": None}, "names no rows"),
    ],
    ids=str,
)
def test_a_config_that_disagrees_with_the_tensors(tmp_path, change, words):
    model, options = tiny_model("qwen3_moe"), {"use_dora": True, "trainable_token_indices": [1, 2]}
    adapters.peft_adapter(model, tmp_path / "in", **ATTENTION | options)
    fields, tensors = adapters.load(tmp_path / "in")
    adapters.save(tmp_path / "in", fields | change, tensors)
    with pytest.raises(AdapterError, match=words):
        as_read(model, tmp_path)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_lora_ga_is_refused_until_it_has_been_converted(tmp_path):
    from peft import LoraGAConfig, get_peft_model, preprocess_loraga

    model, tokens = tiny_model("qwen3_moe"), torch.arange(20)[None]
    config = LoraConfig(
        **PLAIN, **ATTENTION, init_lora_weights="lora_ga", lora_ga_config=LoraGAConfig()
    )
    preprocess_loraga(model, config, lambda: model(tokens, labels=tokens).loss.backward())
    adapted = get_peft_model(model, config).eval()
    config.init_lora_weights = True
    adapted.save_pretrained(first := tmp_path / "first")
    config.init_lora_weights = "lora_ga"
    for name, weight in adapted.named_parameters():
        if ".lora_" in name:
            weight.data += 0.1 * torch.randn_like(weight)

    adapted.save_pretrained(tmp_path / "in")
    with pytest.raises(AdapterError, match=r"lora_ga.*changed the base weights.*--initial"):
        as_read(tiny_model("qwen3_moe"), tmp_path)
    adapted.save_pretrained(tmp_path / "in", path_initial_model_for_weight_conversion=str(first))
    base = tiny_model("qwen3_moe")
    assert_same_logits(as_read(tiny_model("qwen3_moe"), tmp_path), adapted, base)


@pytest.mark.parametrize("init", ["pissa", "olora"])
@pytest.mark.parametrize("rslora", [False, True])
def test_convert_undoes_an_initialisation_that_changed_the_base(moelora, tmp_path, init, rslora):
    from peft import get_peft_model

    options = {"init_lora_weights": init, "use_rslora": rslora, "rank_pattern": {"v_proj": 2}}
    adapted = get_peft_model(tiny_model("qwen3_moe"), LoraConfig(**PLAIN | ATTENTION | options))
    adapted.eval().save_pretrained(first := tmp_path / "first")
    for name, weight in adapted.named_parameters():
        if ".lora_" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(trained := tmp_path / "trained")
    (base := tiny_model("qwen3_moe")).save_pretrained(tmp_path / "base")
    flags = "--to", "fused", "--model", tmp_path / "base", "--initial"
    status, _, errors = moelora("convert", trained, tmp_path / "in", *flags, first)
    assert status == 0, errors
    assert_same_logits(as_read(tiny_model("qwen3_moe"), tmp_path), adapted, base)
    status, _, errors = moelora("convert", trained, tmp_path / "again", *flags, tmp_path / "in")
    assert status == 1 and "other modules or ranks" in errors


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    name=st.text('ab_é\n\x1b"', max_size=20),
    off=st.sampled_from([None, False, 0, "", [], {}]),
    on=st.sampled_from([True, 0.5, -1, "x", [0], {"x": None}]),
)
def test_an_unknown_field_loads_only_while_it_is_off(name, off, on):
    assert PeftConfig(PLAIN | {name: off}).scale("q_proj", 4) == 2
    with pytest.raises(AdapterError, match="does not know") as refusal:
        PeftConfig(PLAIN | {name: on})
    assert repr(name) in str(refusal.value)


def test_trainers_own_notes_load():
    notes = {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True, "lorap_emb_lr": 1e-6}
    notes |= {"_comment": "second run", "tags": ["sql"]}
    assert PeftConfig(PLAIN | notes).scale("q_proj", 4) == 2
