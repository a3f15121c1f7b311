"""A run of `moelora tune`, over each layer shape and rank limit of a model."""

import argparse
import itertools
import os
import time

import torch

from moelora_plugin import compat, settings
from moelora_plugin.commands.config_model import ConfigModel
from moelora_plugin.commands.inputs import serving_dtype
from moelora_plugin.commands.packages import installed_host
from moelora_plugin.commands.tune import session
from moelora_plugin.commands.tune.shapes import layer_shapes
from moelora_plugin.errors import SetupError
from moelora_plugin.tuning.query import Card, PlanQuery

_MAX_TOKENS, _MAX_RANK = 2**17, 512
_FIRST_RELEASES = {"vllm": "0.35", "sglang": "0.5"}


def _device(dtype: torch.dtype) -> torch.device:
    mode = settings.cpu_mode()
    if mode is settings.CpuMode.INTERPRET and dtype is torch.float16:
        return torch.device("cpu")
    if mode is not settings.CpuMode.OFF or not torch.cuda.is_available():
        raise SetupError("Tuning needs the GPU that will serve the model, and MOELORA_CPU unset.")
    return torch.device("cuda", torch.cuda.current_device())


def tune_model(arguments: argparse.Namespace) -> list[session.Outcome]:
    host = arguments.host or installed_host()
    compat.require_since(host, _FIRST_RELEASES[host], "Tuning")
    sizes = sorted({1 << (tokens - 1).bit_length() for tokens in arguments.tokens})
    if sizes[-1] > _MAX_TOKENS or max(arguments.max_lora_rank) > _MAX_RANK:
        raise SetupError(f"--tokens goes up to {_MAX_TOKENS}, and --max-lora-rank to {_MAX_RANK}.")
    model = ConfigModel(arguments.model, asker="`moelora tune`")
    dtype = serving_dtype(arguments.dtype, model)
    is_fp8 = arguments.quantization == "fp8"
    shapes = layer_shapes(model, dtype, arguments.tensor_parallel_size, is_fp8)
    device = _device(dtype)

    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout is for results
    versions = compat.measured_versions(host)
    jobs = list(itertools.product(shapes, dict.fromkeys(arguments.max_lora_rank)))
    folder, outcomes = settings.config_folder(), []
    deadline = time.monotonic() + 60 * arguments.minutes
    for done, (shape, rank) in enumerate(jobs):
        query = PlanQuery(shape, sizes[-1], rank, Card.of(device))
        try:
            rig = session.make_rig(query, device, host)
            seconds = max(1e-3, (deadline - time.monotonic()) / (len(jobs) - done))
            outcomes.append(session.tune(rig, query, sizes, seconds, folder, versions))
            del rig  # before the next one's weights are drawn
        except torch.OutOfMemoryError as error:
            raise SetupError("The GPU is out of memory. Free it, or lower --tokens.") from error
        except OSError as error:
            raise SetupError(
                f"{str(folder)!r} cannot be written ({error.strerror}). "
                "Set MOELORA_CONFIG_DIR to a writable folder."
            ) from error
    return outcomes
