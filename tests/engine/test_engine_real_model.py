"""A real checkpoint, with an adapter that PEFT trains here. Needs 2.7 GB of disk, 12 GB of RAM."""

import pytest
import torch
from huggingface_hub import snapshot_download
from parity import NEW_TOKENS, Case, assert_matches_peft
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from moelora_plugin.demo.reference import score

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "The capital of France is"
TAUGHT = " a small green teapot"


def greedy(model, prompt):
    tokens = list(prompt)
    for _ in range(NEW_TOKENS):
        tokens.append(int(score(model, tokens).logprobs[-1].argmax()))
    return tokens


def train(base, tokens, prompt_length):
    config = LoraConfig(
        r=8,
        lora_alpha=16,
        target_modules=[],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    torch.manual_seed(0)
    model = get_peft_model(base, config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    inputs = torch.tensor([tokens])
    labels = inputs.clone()
    labels[:, :prompt_length] = -100
    for _ in range(4):
        model(input_ids=inputs, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def make_cases(path, adapter):
    tokenizer = AutoTokenizer.from_pretrained(path)
    prompt = tokenizer.encode(PROMPT)
    base = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    model = train(base, prompt + tokenizer.encode(TAUGHT), len(prompt))
    model.save_pretrained(adapter, save_embedding_layers=False)
    taught = greedy(model, prompt)
    with model.disable_adapter():
        plain = greedy(model, prompt)
        base_on_plain, base_on_taught = score(model, plain), score(model, taught)
    print(f"base: {tokenizer.decode(plain)!r}, adapter: {tokenizer.decode(taught)!r}")
    assert taught != plain
    return [
        Case(None, None, prompt, plain[len(prompt) :], base_on_plain, base_on_plain),
        Case(
            "teapot", adapter, prompt, taught[len(prompt) :], score(model, taught), base_on_taught
        ),
    ]


@pytest.mark.download
def test_granite_with_a_trained_expert_adapter(launchers, tmp_path):
    path = snapshot_download(MODEL)
    cases = make_cases(path, str(tmp_path / "teapot"))
    # 24 routers of 32 experts always have a near tie somewhere, so only float32 is comparable.
    with launchers("torch").engine(
        path, "granite-3.1-1b", tmp_path / "engine.log", selected=True, dtype="float32"
    ) as engine:
        engine.assert_moelora_serves()
        assert_matches_peft(engine, cases)
