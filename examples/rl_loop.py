"""An RL-style loop: the engine samples, PEFT takes a step, and the adapter is replaced in memory.

A tiny random MoE model learns to write digits. Run it after `make setup`:

    .venv/bin/python examples/rl_loop.py
"""

import os
import tempfile
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

from moelora_plugin import load_adapter
from moelora_plugin.demo.toy_model import encode, make_model, make_tokenizer

STEPS, SAMPLES, LENGTH = 20, 32, 4
PROMPT = encode("digits>")
DIGITS = torch.tensor(encode("0123456789"))


def start_engine(base: Any, folder: str) -> Any:
    os.environ["MOELORA"] = "1"
    os.environ.setdefault("MOELORA_CPU", "0" if torch.cuda.is_available() else "1")
    from vllm import LLM

    base.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    # The engine shares the machine with the trainer, so it takes little.
    small = {"enforce_eager": True, "gpu_memory_utilization": 0.05, "max_num_seqs": SAMPLES}
    return LLM(folder, enable_lora=True, dtype="float16", **small)


def sample(llm: Any, adapter: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens and their logprobs, each [samples, length]."""
    from vllm import SamplingParams

    sampling = SamplingParams(n=SAMPLES, max_tokens=LENGTH, ignore_eos=True, logprobs=0)
    prompt = {"prompt_token_ids": PROMPT}
    (result,) = llm.generate(prompt, sampling, lora_request=adapter, use_tqdm=False)
    tokens = [list(output.token_ids) for output in result.outputs]
    logprobs = [
        [step[token].logprob for step, token in zip(one.logprobs, one.token_ids, strict=True)]
        for one in result.outputs
    ]
    return torch.tensor(tokens), torch.tensor(logprobs)


def logprobs_under(policy: Any, tokens: torch.Tensor) -> torch.Tensor:
    sequences = torch.cat([torch.tensor(PROMPT).expand(SAMPLES, -1), tokens], dim=1)
    logits = policy(input_ids=sequences[:, :-1]).logits[:, -LENGTH:]
    return logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def train(llm: Any, base: Any) -> None:
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["o_proj"], target_parameters=experts)
    policy = get_peft_model(base, config)
    optimizer = torch.optim.Adam([p for p in policy.parameters() if p.requires_grad], lr=0.01)
    for step in range(STEPS):
        weights = get_peft_model_state_dict(policy, save_embedding_layers=False)
        adapter = load_adapter(llm, "policy", 1, weights, config)
        tokens, sampled = sample(llm, adapter)

        rewards, logprobs = torch.isin(tokens, DIGITS).float(), logprobs_under(policy, tokens)
        optimizer.zero_grad()
        (-(rewards - rewards.mean()) * logprobs).mean().backward()
        optimizer.step()
        gap = (logprobs - sampled).abs().median()
        print(f"step {step}: reward {rewards.mean():.2f}, engine against trainer {gap:.4f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    model = make_model()
    with tempfile.TemporaryDirectory() as scratch:
        train(start_engine(model, scratch), model)
