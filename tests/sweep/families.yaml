# A key is the family's model_type, unless it gives one. catalogue.py describes the fields.
# Those under `cpu` and `gpu` hold for that device only. The GPU runs the families that have `gpu`.
parts:
  - &text_only {language_model_only: true}
  - &full [full_attention, full_attention]
  - &both_windows [sliding_attention, full_attention]
  - &hybrid [linear_attention, full_attention]
  - &without_mla
    variables: {VLLM_MLA_DISABLE: "1"}
    note: Without latent attention
  - &mla {num_key_value_heads: 4, q_lora_rank: 48, kv_lora_rank: 32, head_dim: 16,
          qk_rope_head_dim: 16, qk_nope_head_dim: 24, v_head_dim: 32}
  - &with_mla  # at the sizes that the kernels take
    config: {num_attention_heads: 16, num_key_value_heads: 16, kv_lora_rank: 512, head_dim: 64,
             qk_rope_head_dim: 64, qk_nope_head_dim: 128, v_head_dim: 128}
    engine: {attention_backend: TRITON_MLA}
  - &v3_routing {topk_method: noaux_tc, scoring_func: sigmoid}
  - &without_linear_attention {config: {layer_types: *full}, note: Without linear attention}
  - &with_linear_attention {config: {layer_types: *hybrid}, engine: {gdn_prefill_backend: triton}}
  - &mrope {rope_type: default, rope_theta: 10000.0, mrope_section: [12, 10, 10],
            mrope_interleaved: true}
  - &half_mrope {rope_type: default, rope_theta: 10000.0, mrope_section: [6, 5, 5],
                 partial_rotary_factor: 0.5}
  - &without_indexer {saved: {moe_layer_freq: 1}, variables: {TEST_NO_INDEXER: "1"}, method: stand-ins,
                      note: Without the indexer}
  - &with_mamba {method: stand-ins, note: With a stand-in for Mamba's kernels}
  - &every_layer {saved: {moe_layer_freq: 1}}
  - &with_delta_rule {config: {layer_types: *hybrid}, method: stand-ins,
                      note: With a stand-in for the delta rule}

  - &each_layer {method: each layer}
  - &first_dense [dense, sparse]
  - &pangu {hidden_act: silu, rms_norm_eps: 1.0e-6, rope_theta: 10000.0, first_k_dense_replace: 1,
            n_routed_experts: 8, n_shared_experts: 1, num_experts_per_tok: 2, norm_topk_prob: true,
            moe_intermediate_size: 96, routed_scaling_factor: 1.5, sandwich_norm: true}
  - &plain {hidden_act: silu, rms_norm_eps: 1.0e-6, head_dim: 64, num_experts: 8,
            num_experts_per_tok: 2, moe_intermediate_size: 96, norm_topk_prob: true,
            rope_parameters: {rope_type: default, rope_theta: 10000.0}}
  - &linear_attention {<<: *plain, shared_expert_intermediate_size: 192, linear_conv_kernel_dim: 4,
                       linear_key_head_dim: 128, linear_value_head_dim: 128, attention_bias: false,
                       linear_num_key_heads: 2, linear_num_value_heads: 2}

families:
  afmoe: {name: AFMoE, architecture: AfmoeForCausalLM, config: {global_attn_every_n_layers: 2},
          saved: {score_func: sigmoid, route_norm: true, n_group: 1, topk_group: 1}}
  alice_ai:
    name: Alice AI
    architecture: AliceAIForCausalLM
    transformers: false
    config: {<<: *linear_attention, block_attn_res_block_size: 2,
             kda_allow_negative_eigenvalues: false, router_score_function: sigmoid,
             router_bias_correction: true}
    cpu: {<<: *without_linear_attention, method: stand-ins, stand_ins: alice_ai}
    gpu: *with_linear_attention
  aria: {name: Aria, architecture: AriaForConditionalGeneration, engine: *text_only,
         stand_ins: without_processor}
  axk1:
    name: A.X K1
    architecture: AXK1ForCausalLM
    config: *mla
    cpu: *without_mla
  bailing_moe:
    name: Bailing (Ling)
    architecture: BailingMoeV2ForCausalLM
    also: [BailingMoeForCausalLM]
    transformers: false
    config: {<<: *plain, first_k_dense_replace: 1, num_shared_experts: 1, embedding_dropout: 0.0,
             use_bias: false, use_qkv_bias: false, use_qk_norm: true, score_function: sigmoid,
             moe_router_enable_expert_bias: true, n_group: 1, topk_group: 1}
    sglang: {}
  beam:
    name: Beam
    architecture: BeamForCausalLM
    config: {layer_types: *both_windows, mlp_layer_types: *first_dense,
             final_logit_softcapping: null}
    cpu: *each_layer
  deepseek:
    name: DeepSeekMoE
    architecture: DeepseekForCausalLM
    also: [DeepseekOCRForCausalLM, DeepseekOCR2ForCausalLM, UnlimitedOCRForCausalLM,
           UnlimitedOCR2TextForCausalLM]
    transformers: false
    config: {<<: *pangu}
  deepseek_v2:
    name: DeepSeek-V2
    architecture: DeepseekV2ForCausalLM
    config: {<<: *mla, q_lora_rank: null}
    cpu: *without_mla
    gpu: *with_mla
    sglang: {saved: {moe_layer_freq: 1, scoring_func: softmax}}
  deepseek_v3:
    name: DeepSeek-V3 and Kimi K2
    architecture: DeepseekV3ForCausalLM
    also: [DeepseekV3BidirectionalModel]
    config: {<<: [*mla, *v3_routing]}
    cpu: *without_mla
    gpu: *with_mla
    sglang: *every_layer
  deepseek_v32:
    name: DeepSeek-V3.2
    architecture: DeepseekV32ForCausalLM
    config: {<<: [*mla, *v3_routing], index_n_heads: 4, index_topk: 128}
    cpu: {method: stand-ins, stand_ins: deepseek_v32}
    sglang: *without_indexer
  deepseek_v4:
    name: DeepSeek-V4
    architecture: DeepseekV4ForCausalLM
    also: [DeepseekV4ForConditionalGeneration]
    config: {head_dim: 128, partial_rotary_factor: 0.5, num_key_value_heads: 1, o_groups: 2, o_lora_rank: 64, index_n_heads: 4,
             layer_types: [heavily_compressed_attention, compressed_sparse_attention],
             mlp_layer_types: [hash_moe, moe]}
    saved: {topk_method: noaux_tc}
    renames: {hc_head\.hc: hc_head, attn\.norm: attn.kv_norm}
    cpu: {method: stand-ins, stand_ins: deepseek_v4}
  deepseek_v41:
    name: DeepSeek-V4.1
    architecture: DeepseekV41ForCausalLM
    transformers: false
    config: {<<: *pangu, head_dim: 512, qk_rope_head_dim: 64, q_lora_rank: 48, o_groups: 2,
             o_lora_rank: 64, hc_eps: 1.0e-6, hc_mult: 4, hc_sinkhorn_iters: 2, index_head_dim: 128,
             index_n_heads: 4, index_topk: 512, sliding_window: 128, compress_ratios: [0, 2],
             kv_source_layer_ids: [1], index_source_layer_ids: [1], swiglu_limit: 10.0,
             compress_rope_theta: 10000.0, num_key_value_heads: 1, topk_method: noaux_tc,
             rope_parameters: {rope_type: default, rope_theta: 10000.0}}
    outer: {vision_config: {num_hidden_layers: 1, hidden_size: 64, num_attention_heads: 2}}
    renames: {'^language_model\.(model\.|lm_)': '', embed_tokens: embed}
    engine: *text_only
    cpu: {method: each layer, stand_ins: deepseek_v41}
  ernie4_5_moe: {name: ERNIE-4.5, architecture: Ernie4_5_MoeForCausalLM, config: {moe_layer_end_index: 1}, sglang: {}}
  ernie4_5_vl_moe:
    name: ERNIE-4.5-VL
    architecture: Ernie4_5_VLMoeForConditionalGeneration
    transformers: false  # vLLM reads the config of the original checkpoints, not transformers'
    model_type: ernie4_5_vl_original
    config: {<<: *plain, moe_num_experts: [10, 10], moe_intermediate_size: [96, 32], moe_k: 2,
             moe_num_shared_experts: 2, moe_layer_start_index: [1, 1], moe_layer_end_index: [1, 1],
             pixel_hidden_size: 64, spatial_conv_size: 2, temporal_conv_size: 2, im_patch_id: 2,
             image_start_token_id: 3, image_end_token_id: 4, video_start_token_id: 5,
             video_end_token_id: 6, use_temporal_conv: true, use_bias: false,
             rope_parameters: {rope_type: default, rope_theta: 10000.0, mrope_section: [6, 6, 20]},
             vision_config: {patch_size: 14, spatial_merge_size: 2, in_channels: 3, hidden_size: 64,
                             embed_dim: 64, depth: 1, num_heads: 2, mlp_ratio: 1}}
    renames: {^language_model\.: "", text_experts\.: experts., vision_experts\.: experts.1}
    engine: *text_only
  exaone_moe:
    name: K-EXAONE
    architecture: ExaoneMoeForCausalLM
    also: [ExaoneMoEForCausalLM]
    config: {layer_types: *both_windows}
    sglang: {config: {layer_types: *full}, saved: {is_moe_layer: [false, true]}}
  flex_olmo: {name: FlexOlmo, architecture: FlexOlmoForCausalLM}
  gemma4_text:
    name: Gemma 4 (text)
    architecture: Gemma4ForCausalLM
    config: &gemma4 {enable_moe_block: true, layer_types: *both_windows, attention_k_eq_v: true,
                     hidden_size_per_layer_input: 0, vocab_size_per_layer_input: 64,
                     pad_token_id: 0, global_head_dim: 128, num_global_key_value_heads: 1}
    sglang: {}
  gemma4:
    name: Gemma 4
    architecture: Gemma4ForConditionalGeneration
    also: [Gemma4ForSlotDecision, Gemma4UnifiedForConditionalGeneration]
    config: *gemma4
    outer:
      vision_config: {num_hidden_layers: 1, hidden_size: 64, intermediate_size: 64, head_dim: 32,
                      num_attention_heads: 2, num_key_value_heads: 2, position_embedding_size: 16}
    engine: *text_only
    sglang: {}
  glm4_moe: {name: GLM-4.5, architecture: Glm4MoeForCausalLM, config: {head_dim: 64}, sglang: {}}
  glm4_moe_lite:
    name: GLM-4.7-Flash
    architecture: Glm4MoeLiteForCausalLM
    saved: {first_k_dense_replace: 1}
    config: {<<: [*mla, *v3_routing]}
    cpu: *without_mla
    gpu: *with_mla
    sglang: {}
  glm4v_moe:
    name: GLM-4.5V
    architecture: Glm4vMoeForConditionalGeneration
    saved: {text_config: {use_qk_norm: false}}
    config: {head_dim: 64, rope_parameters: *half_mrope}
    engine: *text_only
    sglang: {}
  glm_moe_dsa:
    name: GLM-5
    architecture: GlmMoeDsaForCausalLM
    config: {<<: [*mla, *v3_routing], index_n_heads: 4, index_topk: 128}
    cpu: {method: stand-ins, stand_ins: deepseek_v32}
    sglang: *without_indexer
  glm5_next:
    name: GLM-5-Next
    architecture: Glm5NextForConditionalGeneration
    saved:
      text_config: {<<: *v3_routing, mhc: true, mla_use_nope: true, indexer_rope_interleave: true,
                    num_nextn_predict_layers: 0}
    config: {<<: *mla, qk_rope_head_dim: 0, index_n_heads: 4, linear_num_heads: 2,
             layer_types: [linear_attention, indexed_attention], mlp_layer_types: *first_dense}
    engine: *text_only
    cpu: {method: stand-ins, stand_ins: glm5_next}
  gpt_oss:
    name: GPT-OSS
    architecture: GptOssForCausalLM
    config:
      intermediate_size: 96
      rope_parameters: {rope_type: yarn, rope_theta: 150000.0, factor: 2.0, beta_fast: 32.0,
                        beta_slow: 1.0, truncate: false, original_max_position_embeddings: 64}
    sglang: {}
  granitemoe: {name: Granite MoE, architecture: GraniteMoeForCausalLM, config: &granite {attention_multiplier: 0.125}, sglang: {}}
  granitemoehybrid:
    name: Granite 4 hybrid
    architecture: GraniteMoeHybridForCausalLM
    config: {<<: *granite, shared_intermediate_size: 192, mamba_n_heads: 4, mamba_d_state: 64, mamba_chunk_size: 64}
    cpu: {config: {layer_types: *full}, note: Without Mamba layers}
    gpu: {config: {layer_types: *hybrid}}
    sglang: {<<: *with_mamba, config: {layer_types: *hybrid, mamba_n_groups: 2}}
  granitemoe_swa:
    name: Granite MoE SWA
    architecture: GraniteMoeSWAForCausalLM
    config: {<<: *granite, shared_intermediate_size: 192}
    sglang: {}
  granitemoeshared:
    name: Granite MoE Shared
    architecture: GraniteMoeSharedForCausalLM
    config: {<<: *granite, shared_intermediate_size: 192}
    sglang: {}
  hunyuan_v1_moe:
    name: Hunyuan-A13B
    architecture: HunYuanMoEV1ForCausalLM
    sglang:
      config: {head_dim: 32}
      saved: {mlp_bias: false, moe_intermediate_size: [160, 160], num_shared_expert: [1, 1],
              use_cla: false, use_mixed_mlp_moe: true, use_qk_norm: true}
  hy_v3:
    name: HY-V3
    architecture: HYV3ForCausalLM
    saved: {first_k_dense_replace: 1, expert_hidden_dim: 96, route_norm: true, qk_norm: true}
    sglang: {}
  hy_v4:
    name: HY-V4
    architecture: HYV4ForCausalLM
    config: {<<: *mla, index_n_heads: 4}
    renames: {hc_pre\.hc_head: hc_head, hc_pre\.(\w+_layer): \1.hc_pre,
              (mlp|experts)\.linear_gate: \1.gate_proj}
    cpu: {method: stand-ins, stand_ins: hy_v4}
  hy_v4_flash:
    name: HY-V4-Flash
    architecture: HYV4FlashForCausalLM
    transformers: false
    config: {<<: [*mla, *pangu], layer_types: [sliding_attention, indexed_attention],
             kv_lora_rank: 512, qk_rope_head_dim: 64, routed_expert_hidden_size: 64,
             rope_parameters: {rope_type: default, rope_theta: 10000.0}}
    cpu: {method: each layer, stand_ins: hy_v4_flash}
  inkling_mm_model:
    name: Inkling
    architecture: InklingForConditionalGeneration
    also: [InklingForCausalLM]
    config: {swa_num_attention_heads: 4, swa_num_key_value_heads: 2, head_dim: 128,
                      unpadded_vocab_size: 64, layer_types: [hybrid_sliding, hybrid],
             mlp_layer_types: *first_dense, logits_mup_width_multiplier: 2.0}
    saved:
      text_config: &inkling
                   {use_embed_norm: true, gate_activation: sigmoid, norm_after_topk: true,
                    o_bias: false, q_bias: false, sconv_kernel_size: 4, use_gate_bias: true,
                    use_global_scale: true, final_logit_softcapping: null, local_layer_ids: [0]}
    engine: *text_only
    variables: {INKLING_MULTIMEM_AR: "0"}
    cpu: {method: each layer, stand_ins: inkling}
    sglang:
      config: {swa_num_key_value_heads: 1, rel_extent: 16}  # two ranks then share that head
      outer: {vision_config: {n_layers: 1}}  # or the tower takes over 20 GB
      saved:
        text_config: {<<: *inkling, use_sconv: true, dense_mlp_idx: 1, intermediate_size: 96,
                      dense_intermediate_size: 160}
      engine: {disable_radix_cache: false, enable_mixed_chunk: false, chunked_prefill_size: -1}
      variables: {TEST_INKLING: "1"}
      method: stand-ins
      note: With stand-ins for its convolutions and its router's kernel
  inkling2:
    name: Inkling2
    architecture: Inkling2ForConditionalGeneration
    also: [Inkling2LoopForConditionalGeneration]
    transformers: false
    config: {num_attention_heads: 8, head_dim: 32, local_layer_ids: [0], n_routed_experts: 8,
             num_experts_per_tok: 2, model_max_length: 128, log_scaling_n_floor: null}
    outer: {tie_word_embeddings: false}
    engine: *text_only
    cpu: {method: stand-ins, stand_ins: inkling2}
    note: Its experts are NVFP4, on which vLLM has no LoRA
  interns1_pro:
    name: Intern-S1-Pro
    architecture: InternS1ProForConditionalGeneration
    transformers: false
    config: {<<: *plain, decoder_sparse_step: 1, mlp_only_layers: [0], router_n_groups: 2,
             rope_parameters: {rope_type: default, rope_theta: 10000.0, fope_init_factor: 0.5,
                               fope_sep_head: true}}
    outer: &qwen_tower
      image_token_id: 2
      video_token_id: 3
      vision_start_token_id: 4
      vision_end_token_id: 5
      vision_config: {depth: 1, hidden_size: 64, intermediate_size: 64, num_heads: 2, patch_size: 16,
                      in_channels: 3, spatial_merge_size: 2, temporal_patch_size: 2,
                      num_position_embeddings: 16, out_hidden_size: 128, hidden_act: gelu}
    engine: *text_only
  interns2_mobius:
    name: Intern-S2-Mobius
    architecture: InternS2MobiusForConditionalGeneration
    transformers: false
    config: {<<: *linear_attention, num_blocks: 1}
    outer: *qwen_tower
    engine: *text_only
    cpu: *without_linear_attention
  k2_horizon:
    name: K2-Horizon
    architecture: K2HorizonForCausalLM
    transformers: false
    config: {<<: *plain, attention_bias: false, attention_gate_func: silu, decoder_sparse_step: 1,
             mlp_only_layers: [0], layernorm_num_groups: 2, moe_gate_bias: true, rope_head_dim: 32,
             mova_num_experts: 4, mova_num_experts_per_tok: 2, num_shared_experts: 1,
             query_key_norm: false, router_scaling_factor: 1.5, router_score_func: sigmoid}
  kimi_k25:
    name: Kimi K2.5
    architecture: KimiK25ForConditionalGeneration
    renames: {model\.blocks: model.layers, ^model\.: ""}
    config: {<<: [*mla, *v3_routing]}
    engine: *text_only
    cpu: *without_mla
    gpu: *with_mla
    sglang: {saved: {text_config: {architectures: [DeepseekV3ForCausalLM], moe_layer_freq: 1},
                     vision_config: {vt_hidden_size: 64, vt_intermediate_size: 64, vt_num_attention_heads: 2,
                                     vt_num_hidden_layers: 1, mm_hidden_size: 64, text_hidden_size: 128}},
             variables: {TEST_NO_TOWER: "1"}}
  kolibri1: {name: Kolibri 1, architecture: Kolibri1ForCausalLM, config: {layer_types: *both_windows}}
  laguna:
    name: Laguna
    architecture: LagunaForCausalLM
    config: {layer_types: *both_windows}
    # vLLM's count of loaded weights misses the router's bias.
    engine: {model_loader_extra_config: {enable_weights_track: false}}
    sglang: {}
  lfm2_moe:
    name: LFM2-MoE
    architecture: Lfm2MoeForCausalLM
    config: {tie_word_embeddings: true}
    note: vLLM ties the head to the embedding, so no merged checkpoint has LoRA on either
    cpu: {config: {layer_types: *full}, note: Without convolutions}
    gpu: {config: {layer_types: [conv, full_attention]}}
  llama4_text:
    name: Llama 4 (text)
    architecture: Llama4ForCausalLM
    config: &llama4 {num_experts_per_tok: 1, intermediate_size_mlp: 192, attention_chunk_size: 16}
    engine: {block_size: 16}
    gpu: {}
  llama4:
    name: Llama 4
    architecture: Llama4ForConditionalGeneration
    config: *llama4
    outer:
      vision_config: {intermediate_size: 256, vision_output_dim: 64, projector_input_dim: 64,
                      projector_output_dim: 64}
    engine: {<<: *text_only, block_size: 16}
    sglang: {config: {use_qk_norm: false, attention_chunk_size: 128}}
  longcat_flash:
    name: LongCat-Flash
    architecture: LongcatFlashForCausalLM
    saved: &longcat_saved {mla_scale_q_lora: true, mla_scale_kv_lora: true,
                           zero_expert_type: identity, moe_intermediate_size: 96}
    config: &longcat {<<: *mla, num_layers: 1, ffn_hidden_size: 160, zero_expert_num: 4}
    cpu: {method: stand-ins}
  longcat_flash_ngram:
    name: LongCat-Flash-Lite
    architecture: LongcatFlashNgramForCausalLM
    model_type: longcat_flash
    config: {<<: *longcat, ngram_vocab_size_ratio: 1, emb_split_num: 1, emb_neighbor_num: 2}
    saved: *longcat_saved
    engine: {model_loader_extra_config: {enable_weights_track: false}}
    cpu: {method: each layer, note: Without its n-gram embedding}
  mellum: {name: Mellum, architecture: MellumForCausalLM, sglang: {config: {layer_types: *both_windows}}}
  minicpm:
    name: MiniCPM-MoE
    architecture: MiniCPMForCausalLM
    transformers: false
    config: {<<: *plain, dim_model_base: 128, scale_depth: 1.4, scale_emb: 1, head_dim: 32}
    stand_ins: minicpm
  minicpm5_moe: {name: MiniCPM5-MoE, architecture: MiniCPM5MoEForCausalLM}
  minimax_m2: {name: MiniMax-M2, architecture: MiniMaxM2ForCausalLM, saved: {scoring_func: sigmoid, use_routing_bias: true, rotary_dim: 64}, sglang: {}}
  mistral_large_3:
    name: Mistral Large 3
    architecture: MistralLarge3ForCausalLM
    model_type: deepseek_v3
    note: Under the names of DeepSeek-V3, not those of Mistral's own format
    config: {<<: [*mla, *v3_routing]}
    cpu: *without_mla
  mixtral: {name: Mixtral, architecture: MixtralForCausalLM, sglang: {config: {head_dim: 32}}}
  muse_spark:
    name: Muse Spark
    architecture: MuseSparkForConditionalGeneration
    saved: {text_config: {num_shared_experts: 0}}
    config: {moe_hidden_size: 64}
    outer:
      out_hidden_size: 256
      projector_hidden_size: 64
      audio_config: {hidden_sizes: [8], patch_sizes: [2], depths: [1]}
    engine: *text_only
    lora_targets: [o_proj, pooler, unpooler]
    note: vLLM refuses to start unless `--lora-target-modules` leaves out the experts, `router` and `qkv_proj`
    cpu: {method: each layer, stand_ins: muse_spark}
  nemotron_h:
    name: Nemotron-H
    architecture: NemotronHForCausalLM
    also: [NemotronHPuzzleForCausalLM, NemotronH_Nano_VL_V2, NemotronH_Omni_Reasoning_V3,
           NemotronH_Nano_Omni_Reasoning_V3, NemotronH_Super_Omni_Reasoning_V3]
    config: {num_hidden_layers: 4, mamba_num_heads: 4, n_groups: 2, chunk_size: 64}
    cpu: {config: {layers_block_type: [full_attention, mlp, full_attention, moe]}, note: Without Mamba layers}
    gpu: {config: {layers_block_type: [linear_attention, mlp, full_attention, moe]}}
    sglang: {<<: *with_mamba, config: {layers_block_type: [linear_attention, mlp, full_attention, moe]},
             saved: {mamba_n_groups: 2}}
  nomic_bert:
    name: Nomic Embed v2
    architecture: NomicBertModel
    method: not run
    note: An encoder, which has no logprobs. In the source, its experts have no LoRA layer
  olmoe: {name: OLMoE, architecture: OlmoeForCausalLM, sglang: {config: {num_key_value_heads: 4}, engine: {tp_size: 1}}}
  pangu_ultra_moe:
    name: openPangu Ultra
    architecture: PanguUltraMoEForCausalLM
    transformers: false
    config: {<<: [*pangu, *mla]}
    cpu: {method: stand-ins}
    gpu: *with_mla
  pangu_pro_moe:
    name: openPangu Pro
    architecture: PanguProMoEV2ForCausalLM
    transformers: false
    config: *pangu
  param2moe: {name: Param2, architecture: Param2MoEForCausalLM}
  phimoe: {name: Phi-3.5-MoE, architecture: PhiMoEForCausalLM,
           config: {lm_head_bias: true, attention_bias: true}, sglang: {}}
  qwen2_moe: {name: Qwen2-MoE, architecture: Qwen2MoeForCausalLM, sglang: {}}
  qwen3_moe: {name: Qwen3-MoE, architecture: Qwen3MoeForCausalLM, gpu: {}, sglang: {}}
  qwen3_next:
    name: Qwen3-Next
    architecture: Qwen3NextForCausalLM
    cpu: *without_linear_attention
    gpu: *with_linear_attention
    sglang: {<<: *with_delta_rule, saved: {full_attention_interval: 2}}
  qwen3_omni_moe_thinker:
    name: Qwen3-Omni
    architecture: Qwen3OmniMoeThinkerForConditionalGeneration
    also: [ClefOmniForJointSchema]
    saved: {vision_config: {image_size: 768, apply_vit_abs_pos_embed: true}}
    stand_ins: qwen3_omni
    config: {head_dim: 64, rope_parameters: *mrope}
    engine: *text_only
  qwen3_vl_moe:
    name: Qwen3-VL-MoE
    architecture: Qwen3VLMoeForConditionalGeneration
    saved: {text_config: {norm_topk_prob: true}}
    transposed: experts
    config: {head_dim: 64, rope_parameters: *mrope}
    engine: *text_only
    sglang: {}
  qwen3_5_moe_text:
    name: Qwen3.5-MoE (text)
    architecture: Qwen3_5MoeForCausalLM
    config: &qwen3_5 {rope_parameters: {<<: *half_mrope, mrope_interleaved: true}}
    cpu: *without_linear_attention
    gpu: *with_linear_attention
    sglang: {<<: *with_delta_rule, saved: &interval {full_attention_interval: 2, partial_rotary_factor: 0.5}}
  qwen3_5_moe:
    name: Qwen3.5-MoE
    architecture: Qwen3_5MoeForConditionalGeneration
    also: [InternS2PreviewForConditionalGeneration]
    config: *qwen3_5
    engine: *text_only
    cpu: *without_linear_attention
    gpu: *with_linear_attention
    sglang: {<<: *with_delta_rule, saved: {text_config: *interval}}
  qwen4_moe:
    name: Qwen4
    architecture: Qwen4MoeForConditionalGeneration
    also: [Qwen4ExpForConditionalGeneration, Qwen4ExpForCausalLM]
    config: {<<: *qwen3_5, hc_lowrank: 32, output_gate_type: sigmoid,
             layer_types: [linear_attention, indexed_attention]}
    engine: *text_only
    cpu: {method: each layer, stand_ins: qwen4}
  sarvam_mla:
    name: Sarvam MLA
    architecture: SarvamMLAForCausalLM
    config: {<<: *mla, q_lora_rank: null}
    cpu: *without_mla
    sglang: {transformers: false, config: {<<: [*pangu, *plain], num_shared_experts: 1, embedding_dropout: 0.0}}
  sarvam_moe: {name: Sarvam MoE, architecture: SarvamMoEForCausalLM, sglang: {transformers: false, config: {<<: *plain, num_shared_experts: 1, first_k_dense_replace: 1, n_group: 1, topk_group: 1, embedding_dropout: 0.0, use_qkv_bias: false, use_bias: false, routed_scaling_factor: 1.5, score_function: sigmoid, moe_router_enable_expert_bias: true}}}
  step5:
    name: Step 5
    architecture: Step5ForCausalLM
    also: [Step5ForConditionalGeneration]
    transformers: false
    config: {use_moe: true, moe_num_experts: 8, moe_top_k: 2, moe_intermediate_size: 96,
             num_attention_heads: 16, num_attention_groups: 4, num_key_value_heads: 4, head_dim: 128,
             layer_types: *both_windows, sliding_window: 16, use_head_wise_attn_gate: true,
             use_moe_router_bias: true, need_fp32_gate: true, sparse_config: {enabled: true}}
    renames: {'\.experts\.\d+\.': .}
    cpu: {method: each layer, stand_ins: step5}

# What host_families.py finds, and is no family of its own.
no_row:
  no experts:
    BagelForConditionalGeneration ClefFlashForJointSchema ColQwen3_5 Glm4vForConditionalGeneration
    GlmOcrForConditionalGeneration GteForSequenceClassification GteNewForSequenceClassification
    GteNewModel MiniCPM3ForCausalLM OmniEVIEBackbone PanguEmbeddedForCausalLM
    Qwen3ASRForConditionalGeneration Qwen3ASRForcedAlignerForTokenClassification
    Qwen3ASRRealtimeGeneration Qwen3_5ForCausalLM Qwen3_5ForConditionalGeneration
    Qwen3_5ForSlotDecision
  draft models, which take no adapter:
    Eagle3DeepseekV2ForCausalLM Eagle3DeepseekV3ForCausalLM EagleDeepSeekMTPModel
    EagleMiniCPMForCausalLM TransformersMoEForMTP
  the Transformers backend, which the rows of Aria, OLMoE and others run:
    TransformersMoEEmbeddingModel TransformersMoEForCausalLM
    TransformersMoEForSequenceClassification TransformersMultiModalMoEForCausalLM
  towers around whichever language model the config names:
    AudioFlamingo3ForConditionalGeneration Blip2ForConditionalGeneration ColPaliForRetrieval
    DotsOCRForCausalLM Eagle2_5_VLForConditionalGeneration Exaone4_5_ForConditionalGeneration
    Gemma3ForConditionalGeneration GlmAsrForConditionalGeneration
    GraniteSpeechForConditionalGeneration GraniteSpeechPlusForConditionalGeneration H2OVLChatModel
    InternS1ForConditionalGeneration InternVLChatModel InternVLForConditionalGeneration
    IsaacForConditionalGeneration JinaVLForRanking Lfm2VlForConditionalGeneration
    Lfm3OmniForConditionalGeneration Lfm3VlForConditionalGeneration
    LightOnOCRForConditionalGeneration LlamaNemotronVLForSequenceClassification LlamaNemotronVLModel
    Llama_Nemotron_Nano_VL LlavaForConditionalGeneration LlavaNextForConditionalGeneration
    LlavaNextVideoForConditionalGeneration MiniCPMO MiniCPMV Mistral3ForConditionalGeneration
    Molmo3ForConditionalGeneration NVLM_D OpenCUAForConditionalGeneration
    PaddleOCRVLForConditionalGeneration PaliGemmaForConditionalGeneration
    PixtralForConditionalGeneration QianfanOCRForConditionalGeneration
    Qwen2VLForConditionalGeneration Qwen2_5OmniThinkerForConditionalGeneration
    Qwen2_5_VLForConditionalGeneration UltravoxModel VoxtralForConditionalGeneration
    VoxtralRealtimeGeneration
