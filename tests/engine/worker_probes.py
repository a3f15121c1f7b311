"""Functions that run inside an engine's worker: `engine.call("on_workers", function, ...)`."""

import copy
import itertools
import os
import time
from types import SimpleNamespace
from unittest import mock

import torch

from moelora_plugin.adapters import pacing


class OverHttp:
    """A worker extension: a server's /collective_rpc calls only methods."""

    def gpu_memory(self):
        return {"reserved": torch.cuda.memory_reserved()}

    def work_in_own_folder(self, folders):
        work_in_own_folder(self, folders.split(os.pathsep) if isinstance(folders, str) else folders)

    def shares(self):
        return {"shares": _moe_layers(self)[0].base_layer.moe_config.moe_parallel_config.sp_size}

    def start_counting_pauses(self):
        """Even a toy's read is due for a pause at every turn."""
        clock = mock.Mock(monotonic=time.monotonic)
        self._counting = mock.patch.multiple(pacing, time=clock, _WORK_SECONDS=0)
        self._counting.start()

    def stop_counting_pauses(self):
        pauses = pacing.time.sleep.call_count
        self._counting.stop()
        return {"pauses": pauses}


def _moe_layers(worker):
    from vllm.lora.layers import FusedMoEWithLoRA

    return [layer for layer in worker.get_model().modules() if isinstance(layer, FusedMoEWithLoRA)]


def _storage_bytes(tensors):
    """Views of one buffer count once."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def pool_bytes(worker):
    """Of the arena, and of the table."""
    pool = worker.model_runner.lora_manager._adapter_manager.pool
    return _storage_bytes([pool.arena]), _storage_bytes(pool.tables.values())


def own_experts(worker):
    """Those of the first layer, by their number in the whole model."""
    return list(_moe_layers(worker)[0].shard.local_expert)


def pooled_bytes(worker):
    pool = worker.model_runner.lora_manager._adapter_manager.pool
    return pool.arena.nbytes - pool.free_elements * pool.arena.itemsize


def sleep_and_lose_lora_memory(worker):
    """Through the patch for older releases. Returns how many tensors were lost meanwhile."""
    from moelora_patches.vllm.versions import sleep

    manager = worker.model_runner.lora_manager._adapter_manager
    lost = [manager.pool.arena, *manager.pool.tables.values(), manager.token_slots._buffer]
    stand_in = mock.Mock(model_runner=worker.model_runner)
    stand_in.sleep = lambda level: [tensor.zero_() for tensor in lost]
    wrapper = SimpleNamespace(worker=stand_in)
    with torch.inference_mode():
        sleep._sleep(wrapper, 2)
        sleep._wake_up(wrapper, ["weights"])
    return len(lost)


def save_base_weights(worker):
    worker.saved_weights = [one.to("cpu", copy=True) for one in worker.get_model().parameters()]


def restore_base_weights(worker):
    for parameter, saved in zip(worker.get_model().parameters(), worker.saved_weights, strict=True):
        parameter.data.copy_(saved)


def sleep_at_level_2(llm):
    """As an RL step does, with the trainer's weights in place of the saved ones."""
    llm.collective_rpc(save_base_weights)
    llm.sleep(level=2)
    torch.full((2**28,), 255, dtype=torch.uint8, device="cuda")  # into the memory just freed
    llm.wake_up()
    llm.collective_rpc(restore_base_weights)


def largest_graph(worker):
    return worker.vllm_config.compilation_config.max_cudagraph_capture_size


def steps_with_fixed_splits(worker):
    """The most tokens in one, for each of FlashAttention's builders."""
    groups = itertools.chain(*worker.model_runner.attn_groups)
    return [builder.max_cudagraph_size for group in groups for builder in group.metadata_builders]


def fixed_splits_under(worker, mode, requests):
    """The same for a builder that starts as FlashAttention's does, which needs a GPU."""
    from vllm.config import CUDAGraphMode

    class Builder:
        requires_block_table_width, max_cudagraph_size = False, 8192

        def __init__(self, *arguments, **options):
            pass

    config, group = worker.vllm_config, copy.copy(worker.model_runner.attn_groups[0][0])
    group.backend = mock.Mock(get_builder_cls=lambda: Builder)
    with (
        mock.patch.object(config.compilation_config, "cudagraph_mode", CUDAGraphMode[mode]),
        mock.patch.object(config.scheduler_config, "max_num_seqs", requests),
    ):
        group.create_metadata_builders(config, worker.device)
    return group.metadata_builders[0].max_cudagraph_size


def stop_using_graphs(worker):
    assert worker.model_runner.cudagraph_manager._graphs_captured
    worker.model_runner.cudagraph_manager._graphs_captured = False


def graph_sizes(worker, has_lora, settings):
    """The largest graphs, for any step and for decoding, as a GPU's config would have them."""
    from vllm.config import CompilationConfig

    config = copy.copy(worker.vllm_config)
    config.compilation_config = CompilationConfig(cudagraph_mode="FULL_AND_PIECEWISE", **settings)
    config.lora_config = config.lora_config if has_lora else None
    with (
        mock.patch.object(config.model_config, "enforce_eager", False),
        mock.patch.object(config.scheduler_config, "max_num_batched_tokens", 10000),
    ):
        config._set_cudagraph_sizes()
    sizes = config.compilation_config
    return sizes.max_cudagraph_capture_size, sizes.max_decode_cudagraph_capture_requests


def check_engine_with(worker, part, field, value):
    from moelora_patches.vllm.layers.support import check_engine

    with mock.patch.object(getattr(worker.vllm_config, part), field, value):
        check_engine(worker.vllm_config)


def _calls(owner, method):
    """Since the first time that it is asked."""
    if not isinstance(getattr(owner, method), mock.Mock):
        setattr(owner, method, mock.Mock(wraps=getattr(owner, method)))
    return getattr(owner, method).call_count


def host_metadata_updates(worker):
    (punica,) = worker.model_runner.lora_manager._adapter_manager.punica_wrapper_mapping.values()
    return _calls(punica, "update_metadata")


def lora_steps(worker):
    return _calls(worker.model_runner, "_set_active_loras")


def adapted_linear_layers(worker):
    """The last names of those that ran their kernels for the latest batch with an adapter."""
    manager = worker.model_runner.lora_manager._adapter_manager
    adapted = [name for name in manager.linear_layers if manager._contexts[name].is_adapted]
    return {name.rpartition(".")[2] for name in adapted}


def stock_linear_bytes(worker):
    """What the host's own classes reserve for the linear layers that ours have taken."""
    manager, held = worker.model_runner.lora_manager._adapter_manager, []
    for layer in manager.linear_layers.values():
        stock = layer.replaces[0](layer.base_layer)
        stock.create_lora_weights(manager.lora_slots, manager.lora_config)
        held += [*stock.lora_a_stacked, *stock.lora_b_stacked]
    return _storage_bytes(held)


def run_the_tower_in_torch(worker):
    """Towers insist on their CUDA ops, whatever the engine's options say."""
    from vllm.model_executor.custom_op import CustomOp

    for name, module in worker.get_model().named_modules():
        if isinstance(module, CustomOp) and not name.startswith("language_model"):
            module._forward_method = module.forward_native


def bypassed_in_towers(worker, forgotten):
    """With no change, and then as if the layer `forgotten` had never been called."""
    from moelora_patches.vllm.worker.checks import calls

    manager = worker.model_runner.lora_manager._adapter_manager
    before = calls.bypassed_in_towers(manager, manager._contexts)
    manager._contexts[forgotten].has_run = False
    return [*before], [*calls.bypassed_in_towers(manager, manager._contexts)]


def work_in_own_folder(worker, folders):
    """So that one relative path leads each rank to other files, as on several machines."""
    parallel = worker.vllm_config.parallel_config
    os.chdir(
        folders[parallel.data_parallel_rank if parallel.data_parallel_size > 1 else worker.rank]
    )


def load_base_weights(worker, weights):
    worker.get_model().load_weights((name, torch.tensor(one)) for name, one in weights.items())


def layer_buffer_bytes(worker):
    """Of the tensors that the MoE LoRA layers hold themselves, apart from the base model's."""

    held = [value for layer in _moe_layers(worker) for value in vars(layer).values()]
    items = [item for one in held for item in (one if isinstance(one, tuple | list) else [one])]
    return _storage_bytes(item for item in items if isinstance(item, torch.Tensor))


def wrap_again_with_parallelism(worker, field, value):
    layer = _moe_layers(worker)[0]
    with mock.patch.object(layer.moe_config.moe_parallel_config, field, value):
        _wrap_again(layer)


def wrap_again_with_int8_experts(worker):
    from vllm.model_executor.layers.fused_moe.config import int8_w8a8_moe_quant_config

    layer, scale = _moe_layers(worker)[0], torch.ones(1)
    config = int8_w8a8_moe_quant_config(scale, scale, None, None)
    with mock.patch.object(layer._moe_kernel.fused_experts, "quant_config", config):
        _wrap_again(layer)


def wrap_again_with_batched_experts(worker):
    from vllm.model_executor.layers.fused_moe.experts.fused_batched_moe import BatchedTritonExperts

    layer, experts = _moe_layers(worker)[0], BatchedTritonExperts.__new__(BatchedTritonExperts)
    with mock.patch.object(layer._moe_kernel.impl, "fused_experts", experts):
        _wrap_again(layer)


def _wrap_again(layer):
    """Offers our layer class the real MoE runner again."""
    routed = layer.base_layer.routed_experts
    as_before_wrapping = {"quant_method": routed.quant_method.old_quant_method}
    with mock.patch.dict(vars(routed), as_before_wrapping):
        type(layer)(layer.base_layer)


def experts_backends(worker):
    """Of each layer: the host's backend, and the weights, hidden size and width that we see."""
    return {
        (type(layer._moe_kernel.fused_experts).__name__, shape.weights, shape.hidden, shape.width)
        for layer in _moe_layers(worker)
        for shape in [layer.shape]
    }


def grouped_gemms(worker):
    """How many of Humming's have been set up."""
    from moelora_patches.vllm.layers.backends import humming

    return humming._grouped_configs.cache_info().currsize


def held_bytes(worker):
    """Of each version in CPU memory, the newest last."""
    return [
        one.shard.cpu_bytes for _, one in sorted(worker.model_runner.lora_manager._held.items())
    ]


def rope_dtypes_around_the_call_check(worker):
    """The cache is float32 first, as GPT-OSS's is when a GPU compiles. Then after a plain run."""
    from moelora_patches.vllm.worker.checks import calls

    runner = worker.model_runner
    rope = worker.get_model().model.layers[0].attn.rotary_emb
    rope.cos_sin_cache = rope.cos_sin_cache.float()
    calls.find_faults(runner, runner.lora_manager._adapter_manager, {}, {})
    after_the_check = rope.cos_sin_cache.dtype
    with torch.inference_mode():
        calls._run_model(runner, 1, True)
    return str(after_the_check), str(rope.cos_sin_cache.dtype)


def layers_on_our_gemm(worker):
    return sum(bool(getattr(one, "_own_outputs", 0)) for one in worker.get_model().modules())


def trips_through_the_cpu(worker):
    """The pieces of payloads and the adapters packed there, since the last call."""
    from moelora_patches.vllm.worker import reading

    inbox = worker.model_runner.lora_manager._inbox
    trips = vars(worker).setdefault("_trips", [])
    if "receive" not in vars(inbox):
        receive, pack = inbox.receive, reading.pack
        inbox.receive = lambda *given: trips.append("piece") or receive(*given)
        reading.pack = lambda *given, **named: trips.append("pack") or pack(*given, **named)
    return [trips.pop() for _ in list(trips)]


def stage_on_the_cpu(worker, is_on):
    """As if the CPU were its GPU. Returns how often a plan has been made, and used again."""
    reader = worker.model_runner.lora_manager._reader
    if worker.device.type == "cpu":
        reader.gpu = worker.device if is_on else None
    counts = reader._plans._find.cache_info()
    return counts.misses, counts.hits


def leave_out_encoder_attention():
    """Before the engine starts. The CPU platform has none, so the model must not depend on it."""
    from vllm.model_executor.models import bert

    bert.EncoderOnlyAttention = lambda **_: lambda q, k, v: v
