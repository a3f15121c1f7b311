"""One `vllm serve` and its client, in a process that the benchmark's engine level drives."""

import asyncio
import json
import multiprocessing
import os
import statistics
import sys
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from vllm.benchmarks import serve as client
from vllm.entrypoints.cli.main import main as vllm_command
from vllm.model_executor.models import registry

from moelora_patches.vllm.drivers.bench import extension
from moelora_patches.vllm.frontend.graph_sizes import MAX_GRAPH_TOKENS
from moelora_plugin.commands.bench.engine.cases import MAX_LENGTH, Case
from moelora_plugin.commands.bench.engine.scenarios import EngineSpec
from moelora_plugin.commands.bench.engine.served_engine import CHUNK_TOKENS, ServedEngine, figure_of
from moelora_plugin.commands.bench.presets import SLOTS
from moelora_plugin.commands.bench.results import DEFAULT_BASE, Serving
from moelora_plugin.commands.bench.worker import serve

_BASE = "base"


def _require_tuned_config(spec: EngineSpec, folder: Path) -> None:
    """Or vLLM would quietly take its default."""
    from vllm.model_executor.layers.fused_moe.fused_moe import get_config_file_name

    name = get_config_file_name(spec.model.preset.experts, spec.model.preset.width, None)
    if not (folder / name).is_file():
        raise RuntimeError(f"{folder} has no {name}. Run `moelora tune` for this shape and GPU.")


def _flags(spec: EngineSpec) -> list[str]:
    flags = [
        *("--host=127.0.0.1", f"--served-model-name={_BASE}", "--disable-uvicorn-access-log"),
        *("--load-format=dummy", "--skip-tokenizer-init", "--no-enable-prefix-caching"),
        f"--worker-extension-cls={extension.__name__}.Extension",
        f"--max-model-len={min(MAX_LENGTH, spec.kv_cache_tokens // 2)}",
        f"--max-num-seqs={max(case.clients for case in spec.cases)}",
        f"--max-num-batched-tokens={min(8192, spec.kv_cache_tokens)}",
        f"--kv-cache-memory-bytes={spec.kv_cache_bytes}",
        "--gpu-memory-utilization=0.01",  # only a check at start, given the line above
    ]
    if spec.model.base == "fp8":
        flags += ["--quantization=fp8"]
    if spec.kind not in ("moelora", DEFAULT_BASE):  # the graphs that moelora picks by itself
        sizes = {"max_prefill_cudagraph_capture_tokens": MAX_GRAPH_TOKENS}
        flags += [f"--compilation-config={json.dumps(sizes)}"]
    if spec.adapter:
        flags += ["--enable-lora", f"--max-loras={SLOTS}", f"--max-lora-rank={spec.max_rank}"]
        flags += [] if spec.adapter.on_attention else ["--lora-target-modules=experts"]
    return flags


def _run_server(arguments: list[str], shared_weights: bytes | None) -> None:
    extension.Extension.shared_handles = shared_weights
    # vLLM would import itself once more, in a subprocess, only to inspect the model's class.
    registry._run_in_subprocess = lambda function: function()
    sys.argv = ["vllm", "serve", *arguments]
    vllm_command()


class BenchEngine(ServedEngine):
    routes = "/v1"

    def launch(self, spec: EngineSpec, model: Path, shared_weights: bytes | None) -> BaseProcess:
        if spec.tuned_folder:
            _require_tuned_config(spec, spec.tuned_folder)
        arguments = [str(model), f"--port={self.port}", *_flags(spec)], shared_weights
        server = multiprocessing.get_context("fork").Process(target=_run_server, args=arguments)
        server.start()
        return server

    def on_worker(self, method: str) -> Any:
        return self.post("/collective_rpc", method=method).json()["results"][0]

    def logprobs(self, adapter: str | None, prompt: list[int]) -> list[float]:
        body = {"model": adapter or _BASE, "prompt": prompt, "max_tokens": 1, "prompt_logprobs": 0}
        (choice,) = self.post("/v1/completions", **body).json()["choices"]
        return [next(iter(at.values()))["logprob"] for at in choice["prompt_logprobs"][1:]]

    def measure(self, case: Case, with_adapters: bool, seed: int) -> tuple[float, Serving]:
        drawn = case.draw(seed)
        run = client.benchmark(
            *(client.TaskType.GENERATION, "openai", f"{self.url}/v1/completions", self.url),
            *(_BASE, _BASE, None),
            [client.SampleRequest(one.prompt, len(one.prompt), one.new_tokens) for one in drawn],
            logprobs=None,
            request_rate=float("inf"),
            burstiness=1,
            disable_tqdm=True,
            num_warmups=0,
            profile=False,
            selected_percentile_metrics=["ttft", "tpot", "itl"],
            selected_percentiles=[50, 99],
            ignore_eos=True,
            goodput_config_dict={},
            max_concurrency=case.clients,
            lora_modules=[self.adapters[one.adapter] for one in drawn] if with_adapters else None,
            lora_assignment="round-robin",
            extra_headers=None,
            extra_body={"temperature": 0}
            | ({"stream_interval": CHUNK_TOKENS} if case.figure == "step" else {}),
            ready_check_timeout_sec=0,
        )
        found = asyncio.run(run)
        if found["failed"]:
            raise RuntimeError(f"A request failed: {next(filter(None, found['errors']))}")
        gaps = [gap for request in found["itls"] for gap in request] or [0]
        first_tokens = [1e3 * seconds for seconds in found["ttfts"]]
        per_token = [
            1e3 * sum(own) / max(1, length - 1)
            for own, length in zip(found["itls"], found["output_lens"], strict=True)
        ]
        step = statistics.median(gaps) / CHUNK_TOKENS
        figure = figure_of(case, step, first_tokens, found["duration"])
        return figure, Serving.of(found["output_throughput"], first_tokens, per_token)


if __name__ == "__main__":
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", no_proxy="127.0.0.1")
    os.environ.update(VLLM_SERVER_DEV_MODE="1", VLLM_ALLOW_RUNTIME_LORA_UPDATING="1")
    os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork")
    serve(BenchEngine())
