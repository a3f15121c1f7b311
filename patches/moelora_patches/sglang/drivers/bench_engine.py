"""One SGLang server and its client, in a process that the benchmark's engine level drives."""

import asyncio
import multiprocessing
import os
import secrets
import statistics
import time
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from moelora_patches.sglang.drivers import bench_probe
from moelora_plugin import settings
from moelora_plugin.commands.bench.engine.cases import MAX_LENGTH, Case, Request
from moelora_plugin.commands.bench.engine.scenarios import EngineSpec
from moelora_plugin.commands.bench.engine.served_engine import (
    CHUNK_TOKENS,
    ServedEngine,
    figure_of,
)
from moelora_plugin.commands.bench.presets import SLOTS
from moelora_plugin.commands.bench.results import Serving
from moelora_plugin.commands.bench.worker import serve
from moelora_plugin.commands.serving import free_port, sglang_variables

_EXPERTS = ["gate_proj", "up_proj", "down_proj"]
_ON_CPU = {"device": "cpu", "attention_backend": "torch_native", "disable_cuda_graph": True}
# The class of the client's flags would import every dataset's packages.
_CLIENT_FLAGS = SimpleNamespace(
    **dict.fromkeys(("disable_ignore_eos", "disable_stream", "cache_report"), False),
    **dict.fromkeys(("return_logprob", "return_routed_experts"), False),
    **dict.fromkeys(("header", "token_ids_logprob")),
    **{"temperature": 0, "top_p": 1, "logprob_start_len": -1, "top_logprobs_num": 0},
)


def _write_tokenizer(folder: Path, size: int) -> None:
    """SGLang's client times only the chunks that have text."""
    words = models.WordLevel({f"t{token}": token for token in range(size)}, unk_token="t0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)


def _options(spec: EngineSpec) -> dict[str, Any]:
    options = {
        "host": "127.0.0.1",
        "nccl_port": free_port(),
        "load_format": "dummy",
        "disable_radix_cache": True,
        "context_length": min(MAX_LENGTH, spec.kv_cache_tokens // 2),
        "max_running_requests": max(case.clients for case in spec.cases),
        "chunked_prefill_size": min(8192, spec.kv_cache_tokens),
        "max_total_tokens": spec.kv_cache_tokens,
        "mem_fraction_static": 0.99,  # only a limit, given the line above
        "quantization": "fp8" if spec.model.base == "fp8" else None,
        "log_level_http": "warning",
    }
    if spec.adapter:
        targets = _EXPERTS + list(spec.model.attention_sizes) * spec.adapter.on_attention
        options |= {"enable_lora": True, "lora_target_modules": targets}
        options |= {"max_lora_rank": spec.max_rank, "max_device_loras": SLOTS}
    if spec.kind == "moelora":
        options["moe_runner_backend"] = "triton"
    elif spec.kind == "stock":
        options["moe_runner_backend"] = spec.peer
        options |= {"lora_backend": "triton_v2"} if spec.peer.startswith("lora") else {}
    return options | (_ON_CPU if settings.cpu_mode() is not settings.CpuMode.OFF else {})


def _run_server(options: dict[str, Any], run_scheduler: Any) -> None:
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    launch_server(ServerArgs(**options), run_scheduler_process_func=run_scheduler)


class BenchEngine(ServedEngine):
    routes = ""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._options = options

    def launch(self, spec: EngineSpec, model: Path, shared_weights: bytes | None) -> BaseProcess:
        os.environ.update(sglang_variables(settings.cpu_mode(), model))
        _write_tokenizer(model, spec.model.vocabulary)
        key = secrets.token_hex()
        self.headers["Authorization"] = f"Bearer {key}"
        options = _options(spec) | self._options | {"model_path": str(model), "port": self.port}
        self._probe, theirs = multiprocessing.Pipe()
        run_scheduler = partial(bench_probe.run_scheduler, theirs, shared_weights)
        server = multiprocessing.get_context("spawn").Process(
            target=_run_server, args=(options | {"admin_api_key": key}, run_scheduler)
        )
        with theirs:
            server.start()
        return server

    def on_worker(self, method: str) -> Any:
        self._probe.send(method)
        return self._probe.recv()

    def logprobs(self, adapter: str | None, prompt: list[int]) -> list[float]:
        body = {"input_ids": prompt, "lora_path": adapter, "sampling_params": {"max_new_tokens": 1}}
        answer = self.post("/generate", **body, return_logprob=True, logprob_start_len=0).json()
        return [logprob for logprob, *_ in answer["meta_info"]["input_token_logprobs"][1:]]

    async def send_all(self, case: Case, drawn: list[Request], with_adapters: bool) -> list[Any]:
        from sglang.benchmark import traffic_requests as client

        clients = asyncio.Semaphore(case.clients)
        sampling: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
        sampling |= {"stream_interval": CHUNK_TOKENS} if case.figure == "step" else {}

        async def send(one: Request) -> Any:
            request = client.RequestFuncInput(
                *(one.prompt, f"{self.url}/generate", len(one.prompt), one.new_tokens, ""),
                lora_name=self.adapters[one.adapter] if with_adapters else None,
                image_data=None,
                args=_CLIENT_FLAGS,
                extra_request_body={
                    "sampling_params": sampling | {"max_new_tokens": one.new_tokens}
                },
            )
            async with clients:
                return await client.async_request_sglang_generate(request)

        return await asyncio.gather(*map(send, drawn))

    def measure(self, case: Case, with_adapters: bool, seed: int) -> tuple[float, Serving]:
        drawn, began = case.draw(seed), time.perf_counter()
        found = asyncio.run(self.send_all(case, drawn, with_adapters))
        seconds = time.perf_counter() - began
        if failed := [one.error for one in found if not (one.success and one.ttft)]:
            raise RuntimeError(f"A request failed: {failed[0]}")
        step = statistics.median([gap for one in found for gap in one.itl] or [0])
        first_tokens = [1e3 * one.ttft for one in found]
        per_token = [1e3 * sum(one.itl) / max(1, one.output_len - 1) for one in found]
        throughput = sum(one.output_len for one in found) / seconds
        serving = Serving.of(throughput, first_tokens, per_token)
        return figure_of(case, step, first_tokens, seconds), serving


if __name__ == "__main__":
    os.environ["no_proxy"] = "127.0.0.1"
    serve(BenchEngine())
