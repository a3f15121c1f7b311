"""SGLang 0.5.23 to 1.0, whose LoRA manager ours replaces. Importing this changes nothing."""

import functools
from typing import Any

from moelora_patches import triton_targets
from moelora_patches.patching import HostMethod, Patches, PatchTarget, require
from moelora_plugin import compat

_SRT = "sglang.srt"
_RUNNER = f"{_SRT}.model_executor.model_runner:ModelRunner"
_MANAGER = f"{_SRT}.lora.lora_manager:LoRAManager"
_DISPATCH = f"{_SRT}.layers.moe.token_dispatcher.standard"
_QUANT = f"{_SRT}.layers.quantization"
_TRITON = f"{_SRT}.layers.moe.moe_runner.triton_utils.fused_moe"

_INIT_MANAGER = PatchTarget(f"{_RUNNER}.init_lora_manager")
_ALL_WEIGHTS = [
    PatchTarget(f"{_SRT}.model_loader.loader:{name}._get_all_weights", ("model_config", "model"))
    for name in ("DefaultModelLoader", "RunaiModelStreamerLoader")
]
_DLLM_RESOLUTION = PatchTarget(f"{_SRT}.arg_groups.dllm_hook:declare_resolution")
_DLLM_LOGGER = PatchTarget(f"{_SRT}.arg_groups.dllm_hook:logger")
_DLLM_ADMISSION = PatchTarget(f"{_SRT}.dllm.mixin.scheduler:SchedulerDllmMixin._fetch_waiting_reqs")
_DWDP = PatchTarget(f"{_SRT}.arg_groups.parallel_hook:handle_dwdp")
_SCHEDULER = f"{_SRT}.managers.scheduler:Scheduler"
_INGEST = PatchTarget(f"{_SCHEDULER}.ingest_requests")
_INPUTS = PatchTarget(f"{_SCHEDULER}.process_input_requests")
_OVERLAP_LOADER = PatchTarget(f"{_SCHEDULER}.init_lora_overlap_loader")
_TURN = PatchTarget(f"{_SCHEDULER}.can_schedule_lora_req", ("req", "running_loras"))
_CAPTURE = PatchTarget(f"{_RUNNER}.init_cuda_graphs")
_RUN = PatchTarget(f"{_SCHEDULER}.run_batch", ("batch",))
_PREFILL_GRAPHS = f"{_SRT}.model_executor.runner.prefill_cuda_graph_runner:PrefillCudaGraphRunner"
_BODY = PatchTarget(f"{_PREFILL_GRAPHS}._run_forward", ("forward_batch", "num_tokens"))
_REPLAY = PatchTarget(f"{_PREFILL_GRAPHS}.execute")
_QK_NORM = "q", "k", "q_norm", "k_norm"
_EAGER = f"{_SRT}.model_executor.runner.base_runner:BaseRunner"
_RESOLVE = PatchTarget(f"{_SRT}.managers.tokenizer_manager:TokenizerManager._resolve_lora_path")
_REFERENCE = PatchTarget(f"{_SRT}.managers.tokenizer_control_mixin:LoRARef")
_WORKER = f"{_SRT}.managers.tp_worker:BaseTpWorker"
_TENSOR_LOAD = PatchTarget(f"{_WORKER}.load_lora_adapter_from_tensors", ("recv_req",))
_ABSORBED = f"{_SRT}.lora.deepseek_mla_correction"
_QUERY = PatchTarget(f"{_ABSORBED}:apply_q_correction", ("attn_module", "q_nope", "q_nope_out"))
_VALUE = PatchTarget(f"{_ABSORBED}:apply_v_correction", ("attn_output", "attn_bmm_flat"))

# What we replace, what we call, and then what the host asks of a manager.
TARGETS = (
    *(_INIT_MANAGER, _DLLM_RESOLUTION, _DLLM_LOGGER, _DLLM_ADMISSION, _RESOLVE, _REFERENCE),
    *(_INPUTS, _QUERY, _VALUE, _TENSOR_LOAD, _CAPTURE, _RUN, _BODY, _REPLAY),
    *(_INGEST, _OVERLAP_LOADER, _TURN, *_ALL_WEIGHTS, _DWDP),
    PatchTarget(f"{_SRT}.arg_groups.overrides:declare_resolution"),
    PatchTarget(f"{_SRT}.arg_groups.model_override_base:model_config_of"),
    PatchTarget(f"{_SRT}.arg_groups.model_override_base:resolving_view"),
    *(
        PatchTarget(f"{_SRT}.environ:Envs.SGLANG_{name}")
        for name in ("DISABLE_DSA_INDEXER_FUSION", "DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD")
    ),
    PatchTarget(f"{_SRT}.layers.parameter:ModelWeightParameter"),
    PatchTarget(f"{_QUANT}.base_config:QuantizeMethodBase"),
    PatchTarget(f"{_SRT}.layers.utils:PPMissingLayer"),
    PatchTarget(f"{_SRT}.models.utils:apply_qk_norm", _QK_NORM, before="1.0"),
    PatchTarget(f"{_SRT}.layers.qk_norm:apply_qk_norm", _QK_NORM, since="1.0"),
    *(PatchTarget(f"{_SRT}.layers.layernorm:{name}") for name in ("RMSNorm", "GemmaRMSNorm")),
    PatchTarget(f"{_SRT}.model_executor.cuda_graph_config:Backend.BREAKABLE"),
    PatchTarget(f"{_SRT}.model_executor.cuda_graph_config:Backend.FULL"),
    PatchTarget(f"{_SRT}.model_executor.forward_batch_info:ForwardMode.MIXED"),
    PatchTarget(f"{_RUNNER}.decode_num_tokens_per_req"),
    PatchTarget(f"{_EAGER}._dummy_run", ("forward_mode_override", "extend_num_tokens_per_req")),
    PatchTarget(f"{_EAGER}._alloc_dummy_decode_buffers", ("allocate_logits_buffer",)),
    PatchTarget(f"{_SRT}.model_executor.forward_batch_info:ForwardMode.EXTEND"),
    PatchTarget(f"{_SRT}.model_executor.cuda_graph_config:cuda_graph_fully_disabled"),
    PatchTarget(f"{_SRT}.runtime_context:LoRABatchLayout.TP_GLOBAL"),
    PatchTarget(f"{_SRT}.layers.dp_attention:dp_slot_in"),
    PatchTarget(f"{_WORKER}.deserialize_own_rank"),
    PatchTarget(f"{_SRT}.managers.io_struct:LoadLoRAAdapterFromTensorsReqInput"),
    PatchTarget(f"{_SRT}.lora.utils:kv_b_lora_correction"),
    *(  # other families must start where a model's file cannot be imported
        PatchTarget(f"{_SRT}.models.{path}", is_source_only=True)
        for path in (
            "deepseek_v2:DeepseekV2AttentionMLA.dispatch_attn_forward_method",
            "deepseek_common.attention_forward_methods.forward_methods:AttnForwardMethod.MLA",
            "inkling_common.attn:InklingAttention",
            "inkling_common.attn:InklingQKVRLinear",
            "inkling_common.dense_mlp:InklingDenseMLP",
            "inkling_common.dense_mlp:InklingBatchDenseMLP._w13_gate_up_contiguous",
            "inkling_common.moe:InklingMoE",
            "inkling_common.moe:InklingSharedFusedMoE",
        )
    ),
    PatchTarget(f"{_SRT}.runtime_context:attention_backends"),
    *(
        PatchTarget(f"{_SRT}.managers.io_struct:{name}ReqInput")
        for name in ("LoadLoRAAdapter", "ReleaseMemoryOccupation", "ResumeMemoryOccupation")
    ),
    PatchTarget(f"{_SRT}.managers.io_struct:UnloadLoRAAdapterReqInput"),
    PatchTarget(f"{_SRT}.managers.io_struct:AbortReq.finished_reason"),
    PatchTarget(f"{_SRT}.managers.schedule_batch:FINISH_ABORT.to_json"),
    PatchTarget(f"{_SRT}.layers.logits_processor:LogitsProcessor._compute_lm_head"),
    PatchTarget(
        f"{_SRT}.layers.vocab_parallel_embedding:VocabParallelEmbedding._embed_local_shard"
    ),
    *(
        PatchTarget(f"{_SRT}.runtime_context:get_{part}")
        for part in ("exec", "forward", "lora", "parallel", "platform", "schedule")
    ),
    PatchTarget(f"{_SRT}.distributed.utils:get_group_rank_size"),
    PatchTarget(f"{_SRT}.managers.io_struct:LoRAUpdateOutput"),
    *(
        PatchTarget(f"{_SRT}.layers.linear:{kind}Linear")
        for kind in ("ColumnParallel", "MergedColumnParallel", "QKVParallel", "RowParallel")
    ),
    PatchTarget(f"{_SRT}.layers.linear:ReplicatedLinear"),
    PatchTarget(
        f"{_SRT}.layers.moe.fused_moe_triton.layer:FusedMoE.run_moe_core", ("dispatch_output",)
    ),
    PatchTarget(
        f"{_SRT}.layers.moe.fused_moe_triton.layer:FusedMoE._weight_loader_impl",
        ("param", "loaded_weight", "weight_name", "shard_id", "expert_id"),
    ),
    PatchTarget(
        f"{_SRT}.layers.moe.fused_moe_triton.layer:"
        "FusedMoE._load_model_weight_or_group_weight_scale"
    ),
    PatchTarget(f"{_SRT}.layers.moe.utils:get_moe_a2a_backend"),
    PatchTarget(f"{_QUANT}.unquant:UnquantizedFusedMoEMethod.get_triton_quant_info"),
    PatchTarget(f"{_QUANT}.fp8:Fp8MoEMethod.get_triton_quant_info"),
    PatchTarget(f"{_QUANT}.marlin_utils:marlin_make_workspace", ("max_blocks_per_sm",)),
    PatchTarget(f"{_QUANT}.mxfp4_marlin_moe:build_marlin_moe_quant_info"),
    PatchTarget(f"{_SRT}.layers.moe.fused_moe_triton.fused_marlin_moe:get_scalar_type"),
    PatchTarget(
        "sglang.kernels.ops.moe.moe_wna16_marlin:moe_wna16_marlin_gemm",
        ("expert_ids_are_sorted", "zero_inactive_output", "has_inactive_prefix_count"),
    ),
    PatchTarget(f"{_TRITON}:moe_align_block_size", ("return_inactive_prefix_count",)),
    PatchTarget(f"{_TRITON}:_prepare_fused_moe_run", ("per_channel_quant", "block_shape")),
    PatchTarget(f"{_TRITON}:invoke_fused_moe_kernel", ("mul_routed_weight", "compute_type")),
    PatchTarget(f"{_SRT}.layers.moe.topk:StandardTopKOutput"),
    PatchTarget(f"{_DISPATCH}:StandardDispatcher.dispatch", ("hidden_states", "topk_output")),
    PatchTarget(f"{_DISPATCH}:StandardCombineInput"),
    PatchTarget(f"{_DISPATCH}:StandardDispatchOutput"),
    PatchTarget(f"{_MANAGER}.load_lora_adapter", ("lora_ref",)),
    PatchTarget(
        f"{_MANAGER}.load_lora_adapter_from_tensors", ("lora_ref", "tensors", "config_dict")
    ),
    PatchTarget(f"{_MANAGER}.unload_lora_adapter", ("lora_ref",)),
    PatchTarget(f"{_MANAGER}.validate_lora_batch", ("lora_ids",)),
    PatchTarget(f"{_MANAGER}.fetch_new_loras", ("new_loras",)),
    PatchTarget(f"{_MANAGER}.prepare_lora_batch", ("forward_batch",)),
    PatchTarget(f"{_MANAGER}.reset_lora_batch"),
    PatchTarget(f"{_MANAGER}.reset_routing_cache"),
    PatchTarget(f"{_MANAGER}.init_decode_cuda_graph_batch_info"),
    PatchTarget(f"{_MANAGER}.supports_prefill_cuda_graph"),
    PatchTarget(f"{_MANAGER}.init_prefill_cuda_graph_batch_info"),
    PatchTarget(f"{_MANAGER}.can_use_prefill_cuda_graph", ("forward_batch",)),
    *triton_targets.TARGETS,
)

_WITH_FP4_EXPERTS = "mxfp4", "modelopt_fp4", "modelopt_mixed"

_patches = Patches()


def _init_lora_manager(runner: Any) -> None:
    from moelora_patches.sglang.layers.norms import follow_qk_norms
    from moelora_patches.sglang.worker.manager import Manager

    runner.lora_manager = manager = Manager(runner)
    if manager.model.norms:
        follow_qk_norms(_patches)


def _decorate_resolution(host_declare: HostMethod) -> HostMethod:
    """The host turns LoRA off for diffusion models."""

    @functools.wraps(host_declare)
    def declare_resolution(*arguments: Any, **changes: Any) -> Any:
        return None if changes == {"enable_lora": False} else host_declare(*arguments, **changes)

    return declare_resolution


def _decorate_options(host_handle: HostMethod) -> HostMethod:
    """Changes the options that moelora cannot follow. A mode that needs one sets it after this."""

    @functools.wraps(host_handle)
    def handle_dwdp(options: Any) -> None:
        from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
        from sglang.srt.arg_groups.overrides import declare_resolution

        if options.enable_lora or (options.enable_lora is None and options.lora_paths):
            # All ranks must get a load in the same turn.
            changes: dict[str, Any] = {"enable_dp_attention_local_control_broadcast": False}
            # The host's LoRA runners need its own LoRA manager.
            if resolving_view(options).moe_runner_backend.startswith("lora_"):
                model = model_config_of(options)
                is_fp4 = model.is_fp4_experts or model.quantization in _WITH_FP4_EXPERTS
                changes["moe_runner_backend"] = "marlin" if is_fp4 else "triton"
            declare_resolution(options, "moelora", **changes)
        host_handle(options)

    return handle_dwdp


def apply() -> None:
    if _patches:
        return
    version = compat.installed_version("sglang")
    require([target for target in TARGETS if target.is_in(version)], compat.remedy("sglang"))
    from moelora_patches.layout_probe import checkpoint
    from moelora_patches.quiet import WithoutWarning
    from moelora_patches.sglang.engine import (
        admission,
        bypasses,
        diffusion,
        loads,
        pipeline,
        prefill_graphs,
        second_reads,
    )
    from moelora_patches.sglang.layers import latent
    from moelora_patches.sglang.worker import expert_layouts

    _patches.replace(_INIT_MANAGER, lambda _: _init_lora_manager)
    for target in _ALL_WEIGHTS:
        _patches.replace(
            target,
            lambda host: expert_layouts.decorate_all_weights(checkpoint.decorate_all_weights(host)),
        )
    _patches.replace(_CAPTURE, bypasses.decorate_capture)
    _patches.replace(_RUN, bypasses.decorate_run)
    _patches.replace(_BODY, prefill_graphs.decorate_body)
    _patches.replace(_REPLAY, prefill_graphs.decorate_replay)
    _patches.replace(_DLLM_RESOLUTION, _decorate_resolution)
    _patches.replace(_DWDP, _decorate_options)
    _patches.replace(_DLLM_LOGGER, lambda host: WithoutWarning(host, "Currently LoRA is not"))
    _patches.replace(_DLLM_ADMISSION, diffusion.decorate_admission)
    _patches.replace(_QUERY, latent.decorate_query)
    _patches.replace(_VALUE, latent.decorate_value)
    _patches.replace(_INPUTS, loads.decorate_inputs)
    _patches.replace(_INGEST, pipeline.decorate_ingest)
    _patches.replace(_OVERLAP_LOADER, admission.decorate_overlap_loader)
    _patches.replace(_TURN, admission.decorate_turn)
    _patches.replace(_TENSOR_LOAD, loads.decorate_tensor_load)
    _patches.replace(_RESOLVE, second_reads.decorate_resolve)
    _patches.replace(_REFERENCE, second_reads.decorate_reference)


undo = _patches.undo
