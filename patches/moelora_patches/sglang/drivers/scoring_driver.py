"""The engine side of `verify` and `demo`. Run it as a module, with the arguments JOB RESULT.

A job has the engine's options, an adapter's path, and sequences of tokens. The result has the
logprob of each token but the first, without and then with the adapter, or else a refusal.
The demo's job and result are those of vLLM's `batch_driver`.
"""

import json
import os
import sys
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from moelora_patches.sglang.drivers import absent_kernels
from moelora_patches.sglang.drivers.readiness import call_when_ready
from moelora_plugin.commands.serving import free_port

_NAME = "verified"

# Not in a function: each process that SGLang spawns imports this module before any of its own.
if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
    sys.modules["sgl_kernel"] = absent_kernels


def _is_patched() -> bool:
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.plugins import load_plugins

    load_plugins()
    return bool(ModelRunner.init_lora_manager.__module__.startswith("moelora_patches."))


def score(job: dict[str, Any]) -> dict[str, Any]:
    import sglang

    if not _is_patched():
        return {"has_moelora": False}
    engine = sglang.Engine(**job["engine"], host="127.0.0.1", nccl_port=free_port())
    # Loaded after the start, so that a refusal is an answer and no crash.
    loading = engine.load_lora_adapter(lora_name=_NAME, lora_path=job["adapter"])
    if not loading.success:
        return {"has_moelora": True, "refusal": loading.error_message.replace(f" {_NAME!r}", "", 1)}
    answers = engine.generate(
        input_ids=job["sequences"] * 2,
        lora_path=[name for name in (None, _NAME) for _ in job["sequences"]],
        sampling_params={"temperature": 0, "max_new_tokens": 1},
        return_logprob=True,
        logprob_start_len=0,
    )
    steps = [step for answer in answers for step in answer["meta_info"]["input_token_logprobs"][1:]]
    return {"has_moelora": True, "logprobs": [logprob for logprob, *_ in steps]}


def _run_counting(pipe: Connection, *arguments: Any, **options: Any) -> None:
    """The scheduler's process, which says whose code runs each layer of experts."""
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.managers.scheduler import run_scheduler_process

    def count(runner: Any) -> None:
        layers = (one for one in runner.model.modules() if isinstance(one, FusedMoE))
        pipe.send([one.run_moe_core.__module__ for one in layers])

    call_when_ready(count)
    run_scheduler_process(*arguments, **options)


def generate(job: dict[str, Any]) -> dict[str, Any]:
    from sglang.srt.entrypoints.engine import Engine

    requests, adapters, (pipe, theirs) = job["requests"], job["adapters"], Pipe(duplex=False)
    Engine.run_scheduler_process_func = staticmethod(partial(_run_counting, theirs))
    options = job["engine"] | {"host": "127.0.0.1", "nccl_port": free_port()}
    with theirs:
        engine = Engine(**options, lora_paths=adapters)
    answers = engine.generate(
        input_ids=[one["prompt"]["prompt_token_ids"] for one in requests],
        lora_path=[one["adapter"] if one["adapter"] in adapters else None for one in requests],
        sampling_params=[
            {"temperature": 0, "max_new_tokens": one["sampling"]["max_tokens"]} for one in requests
        ],
        return_logprob=True,
        top_logprobs_num=[one["sampling"]["logprobs"] for one in requests],
    )
    outputs = []
    for answer in answers:
        steps = answer["meta_info"]["output_top_logprobs"]
        pairs = [[(token, value) for value, token, _ in step] for step in steps]
        outputs.append({"tokens": answer["output_ids"], "logprobs": pairs})
    is_ours = [origin.startswith("moelora_patches.") for origin in pipe.recv()]
    return {"outputs": outputs, "moe_layers": len(is_ours), "moelora_layers": sum(is_ours)}


if __name__ == "__main__":
    job_file, result_file = map(Path, sys.argv[1:])
    job = json.loads(job_file.read_text())
    result_file.write_text(json.dumps(generate(job) if "requests" in job else score(job)))
