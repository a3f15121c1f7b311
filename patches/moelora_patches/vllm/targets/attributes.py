"""What moelora reads or sets on vLLM's objects, which only their source shows ahead of a run.

One that has been renamed would be set to no effect, or read as absent, with no error.
"""

from moelora_patches.patching import PatchTarget
from moelora_patches.vllm.targets.expert_targets import MOE

_LAYERS, _MODELS = "vllm.model_executor.layers", "vllm.model_executor.models"
_KERNELS = "vllm.model_executor.kernels.linear.fp8"
_QUANT = f"{_LAYERS}.quantization.utils"
_LATENT = f"{_LAYERS}.attention.mla_attention"


def _of(owner: str, names: str, since: str = "0", before: str | None = None) -> list[PatchTarget]:
    prefix = owner + ("." if ":" in owner else ":")
    return [
        PatchTarget(prefix + name, since=since, before=before, is_source_only=True)
        for name in names.split()
    ]


TARGETS = (
    # Settings
    *_of("vllm", "SamplingParams"),
    *_of("vllm.envs", "VLLM_USE_MODELSCOPE"),
    *_of("vllm.logger", "init_logger"),
    *_of("vllm.platforms", "current_platform"),
    *_of("vllm.config", "get_current_vllm_config CompilationMode.NONE CUDAGraphMode.NONE"),
    *_of(
        "vllm.config:VllmConfig",
        "cache_config compilation_config lora_config model_config parallel_config scheduler_config",
    ),
    *_of("vllm.config:CompilationConfig", "cudagraph_mode"),
    *_of("vllm.config:CompilationConfig", "cudagraph_mm_encoder", since="0.19"),
    *_of("vllm.config:CacheConfig", "kv_sharing_fast_prefill"),
    *_of("vllm.config:ModelConfig", "enable_prompt_embeds is_multimodal_model"),
    *_of("vllm.config:SchedulerConfig", "max_num_batched_tokens max_num_seqs"),
    *_of(
        "vllm.config:ParallelConfig",
        "data_parallel_rank data_parallel_size distributed_executor_backend local_world_size "
        "decode_context_parallel_size prefill_context_parallel_size "
        "tensor_parallel_size use_ubatching world_size",
    ),
    *_of(
        "vllm.config.lora:LoRAConfig",
        "enable_tower_connector_lora fully_sharded_loras lora_dtype max_cpu_loras max_lora_rank "
        "max_loras",
    ),
    *_of("vllm.config.lora:LoRAConfig", "target_modules", since="0.19"),
    *_of("vllm.config.lora:LoRAConfig", "max_expert_lora_rank", since="0.35"),
    *_of("vllm.engine.arg_utils:EngineArgs", "max_cpu_loras"),
    *_of("vllm.distributed.parallel_state:GroupCoordinator", "cpu_group world_size"),
    *_of("vllm.config.compilation:CUDAGraphCaptureDefaults", "max_prefill_tokens", since="0.35"),
    *_of("vllm.config:VllmConfig", "kv_transfer_config speculative_config"),
    *_of("vllm.config:KVTransferConfig", "kv_connector kv_connector_extra_config"),
    *_of("vllm.config:VllmConfig", "use_v2_model_runner", since="0.22", before="0.34"),
    *_of("vllm.config:ParallelConfig", "enable_batch_sharded_sampling", since="0.29"),
    # The front end and the engine core
    *_of("vllm.entrypoints.llm:LLM", "llm_engine"),
    *_of(
        "vllm.entrypoints.openai.models.serving:OpenAIServingModels", "engine_client lora_requests"
    ),
    *_of("vllm.outputs:RequestOutput", "request_id"),
    *_of("vllm.multimodal.inputs:MultiModalFeatureSpec", "identifier"),
    *_of("vllm.v1.engine", "FinishReason.ERROR EngineCoreOutputs.outputs"),
    *_of("vllm.v1.engine:EngineCoreOutput", "finish_reason pooling_output request_id stop_reason"),
    *_of("vllm.v1.engine:EngineCoreOutput", "error", since="0.33"),
    *_of("vllm.v1.engine.llm_engine:LLMEngine", "engine_core vllm_config"),
    *_of("vllm.v1.engine.llm_engine:LLMEngine", "_lora_adapters", since="0.35"),
    *_of("vllm.v1.engine.async_llm:AsyncLLM", "engine_core vllm_config"),
    *_of("vllm.v1.engine.core_client:MPClient", "core_engines utility_results vllm_config"),
    *_of(
        "vllm.v1.engine.core_client",
        "SyncMPClient.call_utility AsyncMPClient.call_utility_async InprocClient.engine_core",
    ),
    *_of(
        "vllm.v1.engine.output_processor",
        "OutputProcessor.request_states OutputProcessorOutput.request_outputs",
    ),
    *_of("vllm.v1.engine.output_processor:RequestState", "detokenizer external_req_id queue"),
    *_of("vllm.v1.engine.core:EngineCore", "model_executor scheduler vllm_config"),
    *_of("vllm.v1.engine.core:DPEngineCoreProc", "dp_store", since="0.17"),
    *_of("vllm.v1.executor.abstract:Executor", "collective_rpc sleeping_tags"),
    *_of("vllm.v1.executor.uniproc_executor", "UniProcExecutor"),
    *_of("vllm.v1.executor.multiproc_executor:FutureWrapper", "poll", since="0.34"),
    *_of(
        "vllm.v1.core.sched.scheduler:Scheduler",
        "connector ec_connector finished_req_ids finished_req_ids_dict has_requests lora_config "
        "max_num_encoder_input_tokens max_num_running_reqs policy requests running waiting",
    ),
    *_of("vllm.v1.core.sched.scheduler:Scheduler", "skipped_waiting", since="0.18", before="0.31"),
    *_of("vllm.v1.core.sched.scheduler:Scheduler", "current_step", since="0.23"),
    *_of("vllm.v1.core.sched.scheduler:Scheduler", "grammar_compile_error_reqs", since="0.26"),
    *_of(
        "vllm.v1.core.sched.request_queue:RequestQueue", "add_request pop_request prepend_request"
    ),
    *_of(
        "vllm.v1.core.sched.output:SchedulerOutput",
        "num_scheduled_tokens scheduled_encoder_inputs scheduled_new_reqs",
    ),
    *_of("vllm.v1.request:Request", "get_hash_new_full_blocks", before="0.16"),
    *_of(
        "vllm.v1.request:Request",
        "block_hashes client_index is_finished kv_transfer_params lora_request mm_features "
        "request_id status take_events",
    ),
    *_of("vllm.v1.request:RequestStatus", "FINISHED_ABORTED FINISHED_ERROR PREEMPTED WAITING"),
    *_of(
        "vllm.v1.executor.cuda_checkpoint_executor:CUDACheckpointExecutor",
        "_checkpoint_active",
        since="0.34",
    ),
    # Workers, LoRA and linear layers
    *_of("vllm.v1.worker.worker_base", "WorkerWrapperBase.worker WorkerBase.model_runner"),
    *_of("vllm.v1.worker.lora_model_runner_mixin:LoRAModelRunnerMixin", "lora_manager"),
    *_of(
        "vllm.v1.worker.gpu_model_runner:GPUModelRunner",
        "_dummy_run num_prompt_logprobs uniform_decode_query_len",
        before="0.34",
    ),
    *_of("vllm.v1.worker.gpu.model_runner:GPUModelRunner", "_dummy_run lora_config lora_state"),
    *_of("vllm.v1.worker.gpu.model_runner:GPUModelRunner", "decode_query_len", since="0.18"),
    *_of("vllm.config.vllm:VllmConfig", "uniform_decode_query_len", since="0.35"),
    *_of("vllm.v1.worker.utils:AttentionGroup", "metadata_builders", since="0.35"),
    *(
        target
        for builder in (
            "flash_attn:FlashAttentionMetadataBuilder",
            "mla.flashattn_mla:FlashAttnMLAMetadataBuilder",
        )
        for target in _of(
            f"vllm.v1.attention.backends.{builder}", "max_cudagraph_size", since="0.35"
        )
    ),
    *_of("vllm.v1.worker.gpu.lora_utils:LoraState", "lora_ids lora_requests"),
    *_of("vllm.lora.request:LoRARequest", "load_inplace lora_int_id lora_name lora_path"),
    *_of("vllm.lora.request:_TensorLoRARequest", "_lora_tensors _peft_config", since="0.35"),
    *_of(f"{_LAYERS}.logits_processor:LogitsProcessor", "_gather_logits org_vocab_size"),
    *_of("vllm.lora.utils", "get_adapter_absolute_path"),
    *_of("vllm.lora.lora_model:LoRAModel", "id loras"),
    *_of("vllm.lora.lora_weights:LoRALayerWeights", "lora_a lora_b"),
    *_of(f"{_LAYERS}.linear:ReplicatedLinear", "bias"),
    *_of("vllm.config.lora:LoRAConfig", "max_lora_cls_labels", since="0.33"),
    *_of("vllm.lora.model_manager:LRUCacheLoRAModelManager", "_pooling_task", since="0.33"),
    *_of(f"{_LAYERS}.pooler.tokwise.methods:AllPool", "output_sizes_fn", since="0.33"),
    *_of(f"{_LAYERS}.pooler.tokwise.poolers:TokenPooler", "pooling", since="0.33"),
    *_of(
        "vllm.lora.worker_manager:LRUCacheWorkerLoRAManager", "_adapter_manager embedding_modules"
    ),
    *_of(
        "vllm.lora.model_manager:LRUCacheLoRAModelManager",
        "_last_mapping _registered_adapters get_adapter is_pooling_model lora_index_to_id "
        "lora_slots max_num_batched_tokens mm_mapping model modules packed_modules "
        "packed_modules_mapping supports_mm",
    ),
    *_of(
        "vllm.lora.model_manager:LRUCacheLoRAModelManager",
        "supported_modules_to_save",
        since="0.31",
    ),
    *_of(
        "vllm.lora.model_manager:LRUCacheLoRAModelManager",
        "disabled_embedding_modules",
        since="0.35",
    ),
    *_of(
        "vllm.lora.layers",
        "LoRAMapping.index_mapping LoRAMapping.prompt_mapping LoRAMapping.type "
        "LoRAMappingType.LANGUAGE VocabParallelEmbeddingWithLoRA",
    ),
    *_of("vllm.lora.layers", "GateLinearWithLoRA", since="0.19", before="0.20"),
    *_of("vllm.lora.layers", "MLAKVBProjWithLoRA MLAKVBProjWithShardedLoRA", since="0.35"),
    *_of("vllm.lora.layers.base_linear:BaseLinearLayerWithLoRA", "base_layer punica_wrapper"),
    *_of(
        "vllm.lora.layers.base_linear:BaseLinearLayerWithLoRA",
        "_enable_aux_cuda_stream",
        since="0.20",
    ),
    *_of("vllm.lora.punica_wrapper.punica_gpu:PunicaWrapperGPU", "token_mapping_meta"),
    *_of(f"{_MODELS}.utils", "PPMissingLayer"),
    *_of(f"{_MODELS}.module_mapping:MultiModelKeys", "connector language_model tower_model"),
    *_of(f"{_MODELS}.interfaces:SupportsLoRA", "embedding_modules"),
    *_of(f"{_MODELS}.interfaces:SupportsLoRA", "lora_skip_prefixes", since="0.16"),
    *_of(
        f"{_LAYERS}.linear:ColumnParallelLinear",
        "input_size input_size_per_partition output_size output_size_per_partition params_dtype "
        "prefix quant_method return_bias tp_rank tp_size weight_loader",
    ),
    *_of(f"{_LAYERS}.fused_moe.router.gate_linear:GateLinear", "out_dtype", since="0.19"),
    *_of(f"{_LAYERS}.quantization.fp8:Fp8LinearMethod", "fp8_linear", since="0.36"),
    *_of(f"{_KERNELS}.cutlass", "CutlassFp8BlockLinearKernel", since="0.36"),
    *_of(f"{_KERNELS}.triton", "TritonFp8BlockLinearKernel", since="0.36"),
    *_of(f"{_LAYERS}.linear:QKVParallelLinear", "num_kv_head_replicas output_sizes"),
    *_of(
        f"{_LAYERS}.vocab_parallel_embedding:VocabParallelEmbedding",
        "embedding_dim num_embeddings org_vocab_size quant_method shard_indices tp_size",
    ),
    *_of(f"{_LAYERS}.vocab_parallel_embedding:VocabParallelEmbedding", "reduce_results", "0.36"),
    *_of(f"{_LAYERS}.layernorm", "GemmaRMSNorm RMSNorm"),
    *_of(f"{_MODELS}.interfaces:SupportsMultiModal", "embed_input_ids embed_multimodal"),
    # Latent attention
    *_of(
        f"{_LATENT}:MLAAttention",
        "_apply_lora_projection forward_impl impl kv_b_proj",
        since="0.35",
    ),
    *_of(f"{_LATENT}:MLACommonBaseImpl", "forward_mha kv_b_proj", since="0.35"),
    *_of(f"{_LATENT}:MLACommonMetadata", "num_actual_tokens num_decode_tokens prefill", "0.35"),
    *_of(
        f"{_LATENT}:MLACommonPrefillMetadata",
        "chunked_context query_start_loc ChunkedContextMetadata.chunks ContextChunk.request_slice "
        "ContextChunk.token_to_seq",
        since="0.35",
    ),
    *_of(
        f"{_LAYERS}.vocab_parallel_embedding:VocabParallelEmbeddingShardIndices",
        "org_vocab_end_index org_vocab_start_index",
    ),
    *_of(
        "vllm.models.glm5next.common.kda:_Glm5NextMergedColumnParallelLinear",
        "replicated_shard_ids",
        since="0.31",
    ),
    *_of("vllm.v1.worker.gpu_worker:Worker", "model_runner"),
    # Experts
    *_of(f"{MOE}.utils", "moe_kernel_quantize_input"),
    *_of("vllm.config:ParallelConfig", "use_sequence_parallel_moe"),
    *_of("vllm.distributed.parallel_state", "get_dp_group GroupCoordinator.rank_in_group"),
    *_of("vllm.forward_context", "get_forward_context DPMetadata.num_tokens_across_dp_cpu"),
    *_of(f"{MOE}:TritonExperts", "a1_scale per_act_token_quant quant_dtype"),
    *_of(f"{MOE}:TritonExperts", "expects_unquantized_inputs", since="0.35"),
    *_of(
        f"{MOE}.activation:ApplyMoEActivationConfig",
        "activation_situ_beta activation_situ_linear_beta",
        since="0.28",
    ),
    *_of(f"{_LAYERS}.quantization.utils.marlin_utils", "marlin_moe_intermediate_size"),
    *_of(f"{MOE}", "UnquantizedFusedMoEMethod"),
    *_of(f"{MOE}", "MoERunner.routed_experts MoERunner.moe_config", since="0.24"),
    *_of(
        f"{MOE}.routed_experts:RoutedExperts",
        "activation apply_router_weight_on_input expert_map quant_method",
        since="0.24",
    ),
    *_of(f"{MOE}.fused_moe_method_base:FusedMoEMethodBase", "moe_kernel", since="0.17"),
    *_of(f"{MOE}.modular_kernel:FusedMoEKernel", "prepare_finalize", since="0.17"),
    *_of(
        f"{MOE}.config:FusedMoEConfig",
        "experts_per_token hidden_dim in_dtype intermediate_size_per_partition "
        "moe_parallel_config num_experts",
    ),
    *_of(f"{MOE}.config:FusedMoEConfig", "moe_backend num_logical_experts", since="0.17"),
    *_of(
        f"{MOE}.config:FusedMoEConfig",
        "hidden_dim_unpadded intermediate_size_per_partition_unpadded",
        since="0.19",
    ),
    *_of(f"{MOE}.config:FusedMoEParallelConfig", "all2all_backend dp_size enable_eplb use_ep"),
    *_of(f"{MOE}.config:FusedMoEParallelConfig", "is_sequence_parallel", since="0.16"),
    *_of(f"{MOE}.config:FusedMoEQuantConfig", "block_shape quant_dtype use_mxfp4_w4a16 w1_scale"),
    *_of(f"{MOE}.config:FusedMoEQuantConfig", "weight_quant_dtype", since="0.17"),
    *_of(
        f"{MOE}.config:FusedMoEQuantConfig",
        "gemm1_alpha gemm1_beta gemm1_clamp_limit",
        since="0.20",
    ),
    *_of(f"{MOE}:TritonExperts", "block_shape quant_config w1_bias w1_scale w2_bias w2_scale"),
    *_of(f"{MOE}:TritonExperts", "activation_config", since="0.28"),
    *_of(f"{MOE}:TritonExperts", "post_gemm2_hook", since="0.33"),
    *_of(f"{MOE}:TritonExperts", "defer_finalize", since="0.36"),
    *_of(f"{MOE}.experts.marlin_moe:MarlinExperts", "emulate_mxfp8_activations", since="0.36"),
    *_of(
        f"{MOE}.experts.lora_context:MoELoRAContext",
        "aux_stream local_token_lora_mapping",
        since="0.22",
    ),
    *_of(f"{MOE}.experts.lora_context:MoELoRAContext", "original_hidden_states", since="0.24"),
    # Humming
    *_of("vllm.config", "get_current_vllm_config_or_none", "0.36"),
    *_of(
        "vllm.envs",
        "VLLM_BATCH_INVARIANT VLLM_HUMMING_INPUT_QUANT_CONFIG VLLM_STRICT_QUANT_SCHEME",
        "0.36",
    ),
    *_of("vllm.utils.humming", "HummingInputSchema process_input", "0.36"),
    *_of("vllm.utils.humming", "GemmType get_heuristics_config", "0.36"),
    *_of(f"{_QUANT}.quant_utils", "QuantKey.dtype kMxfp4Static kNvfp4Static", "0.36"),
    *_of("vllm.scalar_type:ScalarType", "size_bits", "0.36"),
    *_of(f"{MOE}.config:FusedMoEConfig", "activation is_lora_enabled qat_activation_key", "0.36"),
    *_of(f"{MOE}.config:FusedMoEParallelConfig", "use_all2all_kernels", "0.36"),
    *_of(
        f"{MOE}.experts.fused_humming_moe:HummingIndexedExperts",
        "_hidden_dim _intermediate_dim compute_config_str humming_configs num_experts",
        "0.36",
    ),
    *_of(
        f"{_QUANT}.humming.moe:HummingMoEQuantConfig",
        "w1_hadamard_block_size w2_hadamard_block_size",
        "0.36",
    ),
)
