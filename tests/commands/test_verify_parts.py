"""`moelora verify` without an engine: its references, its pass rule and its prompts."""

import json
import math

import pytest
import tool_adapters as adapters
import torch
from tool_models import FAMILIES, assert_same_logits, save_config, tiny_model

from moelora_plugin.adapters.loading import read_adapter
from moelora_plugin.adapters.storage.files import read_saved
from moelora_plugin.commands.config_model import ConfigModel
from moelora_plugin.commands.verify.comparison import Comparison
from moelora_plugin.commands.verify.engine import Scores
from moelora_plugin.commands.verify.merging import merge
from moelora_plugin.commands.verify.prompts import read_prompts, tokenize
from moelora_plugin.commands.verify.through_peft import why_not_peft, with_peft
from moelora_plugin.demo.toy_model import make_tokenizer
from moelora_plugin.errors import SetupError


def read(model, folder):
    saved, base = read_saved(folder / "in"), ConfigModel(str(save_config(model, folder)))
    return saved, read_adapter(saved.fields, saved.tensors, base), base


@pytest.mark.parametrize("family", FAMILIES)
def test_both_references_give_pefts_logits(tmp_path, family):
    expected = adapters.everything_adapter(model := tiny_model(family), tmp_path / "in")
    saved, adapter, base = read(model, tmp_path)
    assert_same_logits(merge(tiny_model(family), adapter, base), expected, model)
    if why_not_peft(saved, adapter, base):
        # PEFT takes its own targets on shared experts for those of transformers 4.
        with pytest.raises(RuntimeError, match="size mismatch"):
            adapters.load_with_peft(model, tmp_path / "in")
    else:
        assert_same_logits(with_peft(tiny_model(family), saved), expected, model)


def test_merging_keeps_tied_embeddings_apart(tmp_path):
    model = tiny_model("qwen3_moe", tied=True)
    expected = adapters.peft_adapter(model, tmp_path / "in", target_modules=["embed_tokens"])
    _, adapter, base = read(model, tmp_path)
    assert_same_logits(merge(tiny_model("qwen3_moe", tied=True), adapter, base), expected, model)


@pytest.mark.parametrize(
    ("family", "kind", "fields", "objection"),
    [
        ("qwen3_moe", "per expert", {}, None),
        ("qwen3_moe", "per expert", {"use_rslora": True}, "use_rslora"),
        ("qwen3_moe", "per expert", {"alpha_pattern": {"up_proj": 1}}, "alpha_pattern"),
        ("gpt_oss", "per expert", {}, "does not load"),
        ("qwen3_moe", "shared-outer", {}, "shared-outer"),
        ("qwen3_moe", "fused", {"lora_B_layout": "grouped_by_expert"}, "grouped"),
        ("qwen3_moe", "fused", {"target_modules": ["q_proj"]}, "also expects"),
        ("qwen3_moe", "fused", {"target_parameters": ["experts.down_proj"]}, "no place"),
    ],
)
def test_peft_judges_only_what_it_reads_rightly(tmp_path, family, kind, fields, objection):
    model, folder = tiny_model(family), tmp_path / "in"
    if kind == "fused":
        adapters.peft_adapter(model, folder)
    else:
        folders = folder, tmp_path / "other"
        adapters.shared_outer_adapter(model, *folders[:: 1 if kind == "shared-outer" else -1])
        fields = fields | {"target_modules": ["gate_proj", "up_proj", "down_proj"]}
    own, tensors = adapters.load(folder)
    adapters.save(folder, own | fields, tensors)
    saved, adapter, base = read(model, tmp_path)
    if objection:
        assert objection in why_not_peft(saved, adapter, base)
    else:
        assert why_not_peft(saved, adapter, base) is None
        expected = adapters.merged_by_hand(model, folder)
        assert_same_logits(with_peft(tiny_model(family), saved), expected, model)


@pytest.mark.parametrize(
    ("noise", "effect", "served", "failure"),
    [
        (1e-6, 1, lambda change: change, None),
        (0.05, 0.2, lambda change: change, None),
        (1e-3, 1, lambda change: change + 5 * (torch.arange(400) % 20 == 0), None),  # rerouted
        (1e-3, 1, lambda change: 0 * change, "does not apply"),
        (0.05, 0.2, lambda change: 0 * change, "does not apply"),
        (0.05, 0.2, lambda change: change.flip(0), "does not apply"),
        (1e-3, 1, lambda change: 0.9 * change, "does not apply"),
        (0, 0, lambda change: change, "too little"),
        (0.05, 0.05, lambda change: change, "too little"),
        (1e-3, 1, lambda change: change.index_fill(0, torch.tensor(7), math.nan), "not finite"),
    ],
)
def test_the_pass_rule(noise, effect, served, failure):
    torch.manual_seed(0)
    base, change, first, second = torch.randn(4, 400)
    engine = Scores(base + noise * first, base + served(effect * change) + noise * second)
    found = Comparison.of(engine, Scores(base, base + effect * change)).failure
    assert failure in found if failure else found is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_prompt_files(tmp_path, encoding, newline):
    chat = [{"role": "user", "content": "é"}]
    records = [{"text": "a\nb"}, {"prompt": "c", "completion": "d"}, {"messages": chat}]
    for name, lines, expected in (
        ("p.txt", ["café", "", "two"], ["café", "two"]),
        ("p.jsonl", map(json.dumps, records), ["a\nb", "cd", chat]),
    ):
        (tmp_path / name).write_bytes(newline.join(lines).encode(encoding))
        assert read_prompts(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("data", "message"), [(b"\n", "empty"), (b"caf\xe9s", "UTF-8"), (b'"a"\n{"b": 1}', "Line 2")]
)
def test_a_bad_prompt_file_is_refused(tmp_path, data, message):
    (tmp_path / "p.jsonl").write_bytes(data)
    with pytest.raises(SetupError, match=message):
        read_prompts(tmp_path / "p.jsonl")


def test_text_that_is_left_out_is_reported():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}>"
    sequences, warnings = tokenize(["a" * 50, "b", [{"content": "abc"}]], tokenizer, 20)
    assert [tokenizer.decode(tokens) for tokens in sequences] == ["a" * 20, "abc>"]
    assert ("first 20 tokens" in warnings[0], "2 of 3" in warnings[1]) == (True, True)
