"""Classifier heads, of sequences and of tokens, against transformers and PEFT."""

import copy
from types import SimpleNamespace

import pytest
import torch
import worker_probes
from hosts import GPU, needs
from launching import announcements
from offline import EngineError
from parity import TOLERANCE
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import BertConfig, BertForTokenClassification, Qwen3MoeForSequenceClassification

from moelora_plugin.demo.toy_model import make_tokenizer

pytestmark = needs("0.33")
PROMPT = [5, 9, 2, 33, 17, 4, 21, 8, 11, 30]
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def save(model, folder):
    copy.deepcopy(model).half().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return SimpleNamespace(path=str(folder), family=model.config.model_type)


class Adapters:
    def __init__(self, model, head, task, folder):
        self.models, self.head, self.task, self.folder = {None: model}, head, task, folder

    def train(self, name, modules, labels=0, has_bias=False, **settings):
        """With `labels`, the head is saved whole."""
        model = copy.deepcopy(self.models[None])
        if labels:
            setattr(model, self.head, torch.nn.Linear(model.config.hidden_size, labels, has_bias))
            settings["modules_to_save"] = [self.head]
        adapted = get_peft_model(model, LoraConfig(r=4, target_modules=modules, **settings))
        for key, weight in adapted.named_parameters():
            if weight.requires_grad:  # float16 would round so large a bias by up to 0.25
                torch.nn.init.normal_(weight, 600 * key.endswith("bias"), std=0.1)
        adapted.save_pretrained(self.folder / name, save_embedding_layers=False)
        self.models[name] = adapted.eval()

    def edit(self, source, name, change):
        self.models[source].save_pretrained(self.folder / name, save_embedding_layers=False)
        file = self.folder / name / "adapter_model.safetensors"
        save_file(change(load_file(file)), file)

    def expected(self, name, prompt):
        with torch.no_grad():
            return self.models[name](input_ids=torch.tensor([prompt])).logits[0]

    def request(self, engine, name):
        return name and (name, engine.number(name), str(self.folder / name))

    def check(self, engine, *names):
        """As one batch, with prompts of different lengths."""
        prompts = [PROMPT[index:] for index in range(len(names))]
        requests = [self.request(engine, name) for name in names]
        answers = engine.call("classify", prompts, requests, self.task)
        for name, prompt, answer in zip(names, prompts, answers, strict=True):
            served, expected = torch.tensor(answer), self.expected(name, prompt)
            torch.testing.assert_close(served, expected, atol=TOLERANCE, rtol=0)
            base = self.expected(None, prompt)
            shared = min(base.shape[-1], served.shape[-1])
            moved = (served[..., :shared] - base[..., :shared]).abs().max()
            print(f"{name}: off by {(served - expected).abs().max():.4f}, moved by {moved:.2f}")
            assert name is None or moved > 10 * TOLERANCE

    def check_batches(self, engine):
        """More adapters than slots, so each slot holds heads of several kinds in turn."""
        self.check(engine, None)
        self.check(engine, "whole", None, "wide", "factors", "wide")
        self.check(engine, "narrow", "plain", None, "wide")
        self.check(engine, "plain", "plain")
        self.check(engine, "narrow", "narrow")
        self.check(engine, "factors", "whole", "narrow")
        self.check(engine, None, None, None)
        self.check(engine, None, None)


def classifiers(toys, folder):
    torch.manual_seed(0)
    path = toys("qwen3_moe").path
    model = Qwen3MoeForSequenceClassification.from_pretrained(path, num_labels=3, dtype="float32")
    model.config.pad_token_id = 0
    adapters = Adapters(model.half().float(), "score", "classify", folder)
    adapters.train("whole", ["v_proj"], 3, task_type="SEQ_CLS", **EXPERTS)
    return save(model, folder / "base"), adapters


@pytest.mark.parametrize("mode", ["torch", GPU])
def test_heads_for_sequences_share_a_batch_and_the_pool(toys, start, tmp_path, mode):
    base, adapters = classifiers(toys, tmp_path)
    adapters.train("wide", ["v_proj"], 5, has_bias=True)
    adapters.train("narrow", ["v_proj"], 1)
    adapters.train("factors", ["score"], lora_alpha=16)
    adapters.train("plain", ["v_proj", "o_proj"], lora_alpha=32)
    adapters.train("too wide", ["v_proj"], 6)
    weight, bias = (f"base_model.model.score.{leaf}" for leaf in ("weight", "bias"))
    adapters.edit("wide", "headless", lambda all: {k: all[k] for k in all if "score" not in k})
    refused = {
        "has 64 inputs": lambda all: all | {weight: torch.ones(5, 64)},
        "a bias for each label": lambda all: all | {bias: torch.ones(4)},
        "with its weight": lambda all: {k: all[k] for k in all if k != weight},
        "NaN": lambda all: all | {weight: all[weight] * torch.nan},
        "this model lacks": lambda all: {k.replace("score", "classifier"): all[k] for k in all},
    }
    with start(base, mode, runner="pooling", max_lora_cls_labels=5) as engine:
        assert announcements(engine.log)[0].endswith("; 0 LoRA layers stay stock.")
        used = []
        for name in ("headless", "wide"):
            engine.call("classify", [PROMPT], [adapters.request(engine, name)], "classify")
            used += engine.call("on_workers", worker_probes.pooled_bytes)
        without, whole = used[0], used[1] - used[0]
        assert 0 <= whole - without - 2 * 5 * (adapters.models[None].config.hidden_size + 2) < 256
        adapters.check_batches(engine)

        with pytest.raises(EngineError, match="--max-lora-cls-labels 6"):
            engine.add("too wide", tmp_path / "too wide")
        for cause, change in refused.items():
            adapters.edit("wide", "faulty", change)
            with pytest.raises(EngineError, match=cause):
                engine.add("faulty", tmp_path / "faulty")


@pytest.mark.parametrize("mode", ["torch", GPU])
def test_heads_for_tokens_share_a_batch(toys, start, tmp_path, mode):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = BertConfig(vocab_size=128, num_hidden_layers=1, num_labels=3, **sizes)
    model = BertForTokenClassification(config).eval()
    torch.nn.init.normal_(model.classifier.bias)
    torch.nn.init.zeros_(model.bert.encoder.layer[0].attention.output.dense.weight)
    adapters = Adapters(model.half().float(), "classifier", "token_classify", tmp_path)
    adapters.train("whole", ["intermediate.dense"], 3)
    adapters.train("wide", ["intermediate.dense"], 5, has_bias=True)
    adapters.train("narrow", ["intermediate.dense"], 1)
    adapters.train("factors", ["classifier"], lora_alpha=16)
    adapters.train("plain", ["intermediate.dense"], lora_alpha=64)
    options = {"runner": "pooling", "max_lora_cls_labels": 5}
    if mode == "gpu":  # these graphs hold the head too
        options["variables"] = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}
    else:
        options["before"] = worker_probes.leave_out_encoder_attention
    with start(save(model, tmp_path / "base"), mode, **options) as engine:
        adapters.check_batches(engine)


def test_a_head_that_the_engine_would_not_run_is_refused(toys, start, tmp_path):
    base, _ = classifiers(toys, tmp_path)
    with start(toys("qwen3_moe"), "torch") as engine, pytest.raises(EngineError, match="'score'"):
        engine.add("whole", tmp_path / "whole")
    options = {"runner": "pooling", "pooler_config": {"task": "token_classify"}}
    with start(base, "torch", **options) as engine, pytest.raises(EngineError, match="tokens"):
        engine.add("whole", tmp_path / "whole")
