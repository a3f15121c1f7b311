"""The demo from start to end: train, serve, compare."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from tqdm import tqdm

from moelora_plugin.commands import serving
from moelora_plugin.commands.demo.report import Answer, Report
from moelora_plugin.demo import training
from moelora_plugin.demo.reference import score
from moelora_plugin.demo.toy_model import SEPARATOR, encode, make_model, make_tokenizer
from moelora_plugin.settings import HOSTS, CpuMode

_BASE = "base"
_WORDS = (
    "experts adapter kernels routing serving tensors weights mixture prefill decoder batches "
    "latency compute network softmax sampler threads devices"
)
_WORDS_SHOWN = 2
_SAMPLING = {"max_tokens": training.WORD_LENGTH, "logprobs": 3}
_ON_VLLM = {
    "dtype": "float16",
    "max_num_batched_tokens": 256,
    # A toy needs neither compilation nor much of a GPU that others may be using.
    "enforce_eager": True,
    "attention_backend": "TRITON_ATTN",
    "gpu_memory_utilization": 0.03,
    "kv_cache_memory_bytes": 16 * 2**20,
}
_ON_SGLANG = {
    "dtype": "float16",
    "max_total_tokens": 1024,
    "disable_decode_cuda_graph": True,
    "disable_prefill_cuda_graph": True,
    "skip_tokenizer_init": True,
}


def _engine(host: str, model: Path, mode: CpuMode, requests: int) -> dict[str, Any]:
    if host == "vllm":
        return _ON_VLLM | {"model": str(model), "max_num_seqs": requests}
    own = {"attention_backend": "triton", "moe_runner_backend": "triton"}
    if mode is not CpuMode.OFF:
        own = {"attention_backend": "torch_native", "device": "cpu"}
    return _ON_SGLANG | own | {"model_path": str(model), "max_running_requests": requests}


def run_demo(host: str) -> Report:
    mode, device = serving.choose_device()
    transformers.logging.disable_progress_bar()
    steps = training.STEPS * (1 + len(training.ADAPTERS))
    with (
        tempfile.TemporaryDirectory(prefix="moelora-demo-") as scratch,
        tqdm(total=steps, leave=False, disable=None) as progress,
    ):
        folder = Path(scratch)
        models = _train_and_save(folder, progress)
        requests = [(name, word) for word in _clearly_routed_words(models) for name in models]
        progress.set_description(f"Starting {HOSTS[host]}")
        job = {
            "engine": _engine(host, folder / _BASE, mode, len(requests)),
            "adapters": {name: str(folder / name) for name in models if name != _BASE},
            "requests": [
                {
                    "prompt": {"prompt_token_ids": encode(word + SEPARATOR)},
                    "adapter": name,
                    "sampling": _SAMPLING,
                }
                for name, word in requests
            ],
        }
        result = serving.serve(host, job, mode, HF_HUB_OFFLINE="1")
    decode = make_tokenizer().decode
    answers = [
        Answer(name, word, decode(output["tokens"]), _distance(models[name], word, output))
        for (name, word), output in zip(requests, result["outputs"], strict=True)
    ]
    return Report(device, result["moe_layers"], result["moelora_layers"], answers, host)


def _train_and_save(folder: Path, progress: tqdm) -> dict[str, Any]:
    torch.manual_seed(0)
    # Tensors this small gain nothing from more threads, and one gives the same model every time.
    torch.set_num_threads(1)
    progress.set_description("Training the base model")
    base = make_model()
    training.train_base(base, progress)
    # The engine holds float16 weights, so the reference starts from the same values.
    base.half().save_pretrained(folder / _BASE)
    make_tokenizer().save_pretrained(folder / _BASE)
    models = {_BASE: base.float()}
    for name, task, rank in training.ADAPTERS:
        progress.set_description(f"Training the {name} adapter")
        with warnings.catch_warnings():
            # PEFT remarks that experts are not among the layer types it knows.
            warnings.filterwarnings("ignore", module="peft")
            models[name] = training.train_adapter(base, task, rank, progress)
            models[name].save_pretrained(folder / name, save_embedding_layers=False)
    return models


def _clearly_routed_words(models: dict[str, Any]) -> list[str]:
    """Words far from a router tie, where float16 and float32 may rightly pick other experts."""
    tasks: dict[str, training.Task] = {_BASE: str}
    tasks |= {name: task for name, task, _ in training.ADAPTERS}

    def margin(word: str) -> float:
        return min(
            float(score(models[name], encode(word + SEPARATOR + task(word))).router_margins.min())
            for name, task in tasks.items()
        )

    return sorted(_WORDS.split(), key=margin, reverse=True)[:_WORDS_SHOWN]


def _distance(model: Any, word: str, output: dict[str, Any]) -> float:
    reference = score(model, encode(word + SEPARATOR) + output["tokens"])
    return reference.distance([dict(step) for step in output["logprobs"]])
