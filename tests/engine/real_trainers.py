"""A framework's own GRPO trainer, for a few steps: real_trainers.py NAME MODEL OUTPUT [SERVER].

It saves the policy after each step, and notes each rollout with the step that it asked for.
"""

import json
import os
import site
import sys
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

site.addsitedir(os.environ["TEST_FRAMEWORK"])

import torch
from transformers import TrainerCallback

STEPS = 6
PROMPTS = [[{"role": "user", "content": f"abc{number}"}] for number in range(48)]
SETTINGS = {"learning_rate": 0.04, "lr_scheduler_type": "constant", "max_steps": STEPS}
SETTINGS |= {"num_generations": 4, "max_completion_length": 8, "use_cpu": True, "bf16": False}
SETTINGS |= {"report_to": "none", "save_strategy": "no", "gradient_checkpointing": False}
NAME, MODEL, OUTPUT = sys.argv[1:4]


def note(step, prompt, tokens, logprobs):
    with Path(OUTPUT, "rollouts.jsonl").open("a") as file:
        print(json.dumps([step, prompt, tokens, logprobs]), file=file)


class Saving(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        model.save_pretrained(Path(OUTPUT, f"step-{state.global_step}"))

    on_train_begin = on_step_end


def reward(completions, **_):
    return [float(sum(map(str.isupper, str(one)))) for one in completions]


def _attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """In place of FlashAttention, whose causal mask ends at each sequence's last key."""
    parts = []
    for rows, keys in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
        q, k, v = query[slice(*rows)], key[slice(*keys)], value[slice(*keys)]
        mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        by_head = (one.transpose(0, 1) for one in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        parts.append(attend(*by_head, mask, scale=softmax_scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(parts)


if NAME == "TRL":  # its rollouts run in a spawned process, which must find this class
    from trl.trainer import async_grpo_trainer as trl

    class NotingLoop(trl.AsyncRolloutLoop):
        async def _post(self, path, payload, *others, **options):
            answer = await super()._post(path, payload, *others, **options)
            step, (choice,) = int(payload["model"].rpartition("-v")[2]) - 1, answer["choices"]
            note(step, payload["prompt"], choice["token_ids"], choice["logprobs"]["token_logprobs"])
            return answer


def train_with_trl():
    """It sends vLLM an adapter only if that has no fused experts."""
    from datasets import Dataset
    from peft import LoraConfig

    trl._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=_attention)
    trl.get_peak_flops_per_device = lambda *_: None  # it asks a GPU
    trl.AsyncGRPOTrainer.loop_cls = NotingLoop
    options = {"vllm_server_base_url": sys.argv[4], "max_staleness": 1, "token_budget": 64}
    trl.AsyncGRPOTrainer(
        MODEL,
        reward,
        trl.AsyncGRPOConfig(OUTPUT, dtype="float32", **SETTINGS, **options),
        Dataset.from_dict({"prompt": PROMPTS}),
        callbacks=[Saving()],
        peft_config=LoraConfig(r=8, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]),
    ).train()


def train_with_ms_swift():
    from swift import RLHFArguments, rlhf_main
    from swift.callbacks import callbacks_map
    from swift.rewards import ORM, orms
    from vllm.v1.engine.llm_engine import LLMEngine

    host_step, saving = LLMEngine.step, Saving()

    def step(engine):
        for result in (results := host_step(engine)):
            if result.finished and (output := result.outputs[0]).logprobs:
                tokens, done = list(output.token_ids), len(list(Path(OUTPUT).glob("step-*"))) - 1
                logprobs = [one[t].logprob for t, one in zip(tokens, output.logprobs, strict=True)]
                note(done, result.prompt_token_ids, tokens, logprobs)
        return results

    LLMEngine.step, callbacks_map["saving"] = step, lambda *_: saving
    orms["capitals"] = type("Capitals", (ORM,), {"__call__": staticmethod(reward)})
    data = Path(OUTPUT, "prompts.jsonl")
    data.write_text("\n".join(json.dumps({"messages": one}) for one in PROMPTS))
    engine = {"use_vllm": True, "vllm_mode": "colocate", "vllm_enable_lora": True}
    arguments = RLHFArguments(
        **{"rlhf_type": "grpo", "model": MODEL, "model_type": "qwen3_moe", "template": "dummy"},
        **{"dataset": [str(data)], "output_dir": OUTPUT, "torch_dtype": "float32", "beta": 0.0},
        **{"reward_funcs": ["capitals"], "callbacks": ["saving"], "per_device_train_batch_size": 8},
        **{"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "lora_dropout": 0},
        **{"top_k": -1, "top_p": 1.0, "temperature": 1.0, "vllm_max_model_len": 64},
        **engine | SETTINGS,
    )
    rlhf_main(arguments)


if __name__ == "__main__":
    {"TRL": train_with_trl, "ms-swift": train_with_ms_swift}[NAME]()
