# What moelora serves, and what was tested where. Start-up, the tests and the README read this.
# After a change, replace the README's tables with the output of `moelora compat --tables`.
format: 2
hosts:
  vllm:
    # Oldest first. Under `tested`, a device is named only if an engine has served adapters on it.
    ranges:
      - versions: ">=0.15.0,<0.20"
        patch_module: moelora_patches.vllm.v0_15
        features: [expert LoRA, linear LoRA]
        tested:
          "0.15.1": {}
          "0.19.1": {}
      - versions: ">=0.20.0,<0.24"
        patch_module: moelora_patches.vllm.v0_20
        features: [expert LoRA, linear LoRA]
        tested:
          "0.22.1": {}
      - versions: ">=0.24.0,<0.36"
        patch_module: moelora_patches.vllm.v0_24
        features: [expert LoRA, linear LoRA, quantised bases, pooling models, towers]
        tested:
          "0.26.0": {}
          "0.33.0": {}
          "0.35.0":
            cpu: torch 2.14, Triton 3.8
            gpu: H100, torch 2.11, Triton 3.6

    # `cpu` and `gpu` list the versions on which a tiny random model matched PEFT.
    families:
      - {name: Qwen3-MoE, model_type: qwen3_moe, cpu: ["0.35.0"]}
      - {name: Mixtral, model_type: mixtral, cpu: ["0.35.0"]}
      - {name: Granite MoE, model_type: granitemoe, cpu: ["0.35.0"]}
      - {name: Qwen2-MoE, model_type: qwen2_moe, cpu: ["0.35.0"]}
      - {name: GLM-4 MoE, model_type: glm4_moe, cpu: ["0.35.0"]}
      - {name: OLMoE, model_type: olmoe, cpu: ["0.35.0"]}
      - {name: DeepSeek-V3, model_type: deepseek_v3, cpu: ["0.35.0"], note: With MLA turned off}
      - {name: GPT-OSS, model_type: gpt_oss, cpu: ["0.35.0"]}
      - {name: Llama 4, model_type: llama4_text, cpu: ["0.35.0"], note: Text only}
      - {name: Qwen3-VL-MoE, model_type: qwen3_vl_moe, cpu: ["0.35.0"], note: Text only}
      - {name: Qwen3, model_type: qwen3, cpu: ["0.35.0"], note: No experts}

    layouts:
      - {name: One device, cpu: ["0.35.0"]}
      - {name: Tensor parallel, cpu: ["0.35.0"], note: Two processes}
      - name: Tensor parallel, fully sharded
        cpu: ["0.35.0"]
        note: Two processes
      - {name: Pipeline parallel, cpu: ["0.35.0"], note: Two processes}
      - name: Expert parallel
        cpu: ["0.35.0"]
        note: Two processes; linear and round-robin placement
      - {name: Data parallel, note: Refused at start}
      - {name: Expert load balancing, note: Refused at start}

  sglang:
    ranges:
      - versions: ">=0.5.23,<1.1"
        patch_module: moelora_patches.sglang.v0_5
        features: [expert LoRA, linear LoRA, diffusion models]
        tested:
          "0.5.23": {}
          "1.0.1": {}
    families: []
    layouts: []
