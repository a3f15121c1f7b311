"""What the sweep's fork server imports: SGLang once for all engines, apart from the reference."""

import importlib
import multiprocessing
import os
import signal
import threading
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import faulty_layers
import linear_attention
import sglang_engine
import torch
from from_parameters import draw_weights, experts_apart, parameters_apart, register_config
from random_weights import is_language
from safetensors.torch import save_file

_PACKED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def _import_sglang():
    from sglang.srt.managers.tokenizer_manager import TokenizerManager
    from sglang.srt.plugins import load_plugins

    def without_processor(manager):
        manager.mm_processor = manager.processor = manager.tokenizer = None

    with mock.patch.object(torch.ops, "sgl_kernel", create=True):  # it looks Intel's kernels up
        importlib.import_module("sglang.srt.models.gemma4_causal")
    load_plugins()
    for family in ("gemma4_causal", "mllama4", "qwen3_next"):
        importlib.import_module(f"sglang.srt.models.{family}")._is_cpu = False
    mamba = importlib.import_module("sglang.srt.layers.attention.mamba.mamba")
    mamba.MambaMixer2.forward = _mix_without_state
    torch.mm = lambda a, b, out_dtype=None: a @ b  # only CUDA takes that argument
    TokenizerManager.init_tokenizer_and_processor = without_processor


def _mix_without_state(mixer, *, hidden_states, output=None, **_):
    """In place of Mamba's kernels. Each slice of in_proj counts, on any number of ranks."""
    heads, groups = mixer.num_heads // mixer.tp_size, mixer.n_groups // mixer.tp_size
    sizes = [heads * mixer.head_dim] * 2 + [groups * mixer.ssm_state_size] * 2 + [heads]
    gate, x, b, c, steps = mixer.in_proj(hidden_states)[0].split(sizes, 1)
    by_group = (b * c.tanh()).unflatten(1, (groups, -1)).mean(2) * mixer.ssm_state_size**0.5
    by_head = steps.sigmoid() * by_group.repeat_interleave(heads // groups, 1)
    out, _ = mixer.out_proj(gate.sigmoid() * x * by_head.repeat_interleave(mixer.head_dim, 1))
    return out if output is None else output.copy_(out), None, None


def _leave_out_tower(model_class):
    host_load = model_class.load_weights
    model_class.load_weights = lambda model, weights: host_load(
        model, (one for one in weights if is_language(one[0]))
    )


def _parameters(model):
    """Each one, in the parts that a checkpoint has."""
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    seen = set()
    for name, module in model.named_modules():
        if isinstance(module, FusedMoE):
            names = "gate_proj", "up_proj", "down_proj"
            yield from experts_apart(name, module.w13_weight, module.w2_weight, *names)
        else:
            yield from parameters_apart(name, module, _PACKED, seen)


def _write_when_built(family):
    """The first engine's model's parameters give a checkpoint, which then loads."""
    from sglang.srt.model_loader.loader import DefaultModelLoader

    host_weights = DefaultModelLoader._get_all_weights

    def all_weights(loader, config, model):
        if not (path := Path(config.model_path, "model.safetensors")).exists():
            save_file(draw_weights(_parameters(model)), path)
        return host_weights(loader, config, model)

    register_config(family)
    DefaultModelLoader._get_all_weights = all_weights


def _end_with(connection):
    wait([connection])
    os.killpg(0, signal.SIGKILL)


def serve(connection, lifeline, log, variables):
    """Until the other end of `lifeline` closes."""
    os.setsid()
    with log.open("a") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    os.environ.update(variables)
    # Or the start would refuse what it cannot confirm, and a pass would then admit it unjudged.
    faulty_layers.set_swept("TEST_UNSWEPT" not in os.environ)
    if "TEST_NO_INDEXER" in variables:  # its kernels need a GPU, and short texts keep all tokens
        importlib.import_module("sglang.srt.configs.model_config")._DSA_ARCHITECTURES = ()
    if "TEST_NO_TOWER" in variables:  # transformers saves it under other names than Kimi's own
        _leave_out_tower(importlib.import_module("sglang.srt.models.kimi_k25").EntryClass[0])
    if "TEST_INKLING" in variables:
        linear_attention.install_inkling()
    if family := variables.get("TEST_FROM_PARAMETERS"):
        _write_when_built(family)
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    threading.Thread(target=_end_with, args=(lifeline,), daemon=True).start()
    try:
        sglang_engine.obey(connection)
    except BaseException:
        traceback.print_exc()
    os.killpg(0, signal.SIGKILL)


_import_sglang()
