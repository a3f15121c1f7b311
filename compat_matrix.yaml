# What moelora serves, and what was tested where. Start-up, the tests and the README read this.
# After a change, paste what `moelora compat` prints into the README or docs/sglang.md.
# A comment in each page has the flags.
format: 2
hosts:
  vllm:
    # Oldest first. Under `tested`, a device is named only if an engine has served adapters on it.
    ranges:
      - versions: ">=0.15.0,<0.20"
        patch_module: moelora_patches.vllm.versions.v0_15
        features: [expert LoRA, linear LoRA, pooling models]
        tested:
          "0.15.1": {cpu: "torch 2.9, Triton 3.5"}
          "0.19.1": {cpu: "torch 2.10, Triton 3.6"}
      - versions: ">=0.20.0,<0.24"
        patch_module: moelora_patches.vllm.versions.v0_20
        features: [expert LoRA, linear LoRA, pooling models, towers]
        tested:
          "0.22.1": {cpu: "torch 2.11, Triton 3.6"}
      - versions: ">=0.24.0,<0.37"
        patch_module: moelora_patches.vllm.versions.v0_24
        features: [expert LoRA, linear LoRA, pooling models, towers, quantised bases]
        tested:
          "0.26.0": {cpu: "torch 2.11, Triton 3.6", gpu: "H100, torch 2.11, Triton 3.6"}
          "0.33.0": {cpu: "torch 2.14, Triton 3.8"}
          "0.35.0": {cpu: "torch 2.14, Triton 3.8", gpu: "H100, torch 2.14, Triton 3.8"}
          "0.36.0": {cpu: "torch 2.14, Triton 3.8", gpu: "H100, torch 2.11, Triton 3.6"}

    # `cpu` and `gpu` list the versions on which a tiny random model matched PEFT.
    families:
      - name: Qwen3-MoE
        model_type: qwen3_moe
        cpu: &all ["0.15.1", "0.19.1", "0.22.1", "0.26.0", "0.33.0", "0.35.0"]
        gpu: ["0.26.0", "0.35.0"]
      - {name: Mixtral, model_type: mixtral, cpu: *all, gpu: &newest ["0.35.0"]}
      - {name: Granite MoE, model_type: granitemoe, cpu: *all, gpu: *newest}
      - {name: Qwen2-MoE, model_type: qwen2_moe, cpu: *all, gpu: *newest}
      - {name: GLM-4 MoE, model_type: glm4_moe, cpu: *all, gpu: *newest, note: In float32 before 0.35}
      - {name: GPT-OSS, model_type: gpt_oss, cpu: *all, gpu: *newest}
      - {name: Llama 4, model_type: llama4_text, cpu: *all, gpu: *newest, note: Text only}
      - name: Qwen3-VL-MoE
        model_type: qwen3_vl_moe
        cpu: ["0.19.1", "0.22.1", "0.26.0", "0.33.0", "0.35.0"]
        gpu: *newest
        note: Text only. Tower and connector LoRA is tested on the dense Qwen3-VL, on the CPU
      - {name: OLMoE, model_type: olmoe, cpu: *newest, gpu: *newest}
      - name: DeepSeek-V3
        model_type: deepseek_v3
        cpu: *newest
        gpu: *newest
        note: The CPU ran it without latent attention
      - name: Qwen3-Next
        model_type: qwen3_next
        cpu: *newest
        gpu: *newest
        note: The CPU ran it without linear attention
      - name: Nemotron-H
        model_type: nemotron_h
        cpu: *newest
        gpu: *newest
        note: The CPU ran it without Mamba layers
      - name: Bailing
        model_type: bailing_moe
        cpu: *newest
        gpu: *newest
        note: Against GLM-4 MoE with the same weights
      - {name: Qwen3, model_type: qwen3, cpu: *all, gpu: *newest, note: No experts}

    layouts:
      - name: One device
        cpu: &every ["0.15.1", "0.19.1", "0.22.1", "0.26.0", "0.33.0", "0.35.0", "0.36.0"]
        gpu: ["0.26.0", "0.35.0", "0.36.0"]
      - {name: Tensor parallel, cpu: *every, gpu: ["0.36.0"], note: Two processes; on one GPU over gloo}
      - {name: "Tensor parallel, fully sharded", cpu: *every, gpu: ["0.36.0"], note: The same}
      - {name: Pipeline parallel, cpu: &latest ["0.35.0", "0.36.0"], note: Two processes}
      - name: Expert parallel
        cpu: ["0.22.1", "0.26.0", "0.33.0", "0.35.0", "0.36.0"]
        gpu: ["0.36.0"]
        note: Two processes; on the CPU also round-robin placement
      - name: Data parallel
        cpu: *latest
        note: Two processes; on 0.36 also four, with tensor, expert and sequence parallelism
      - {name: Expert load balancing, note: Refused at start}

    # `moelora compat --frameworks` drives the newest vLLM with each one's own code, on the CPU.
    frameworks:
      - name: verl
        packages: [verl==0.9.1]
        needs: [codetiming, datasets, hydra-core, orjson, ray, tensordict, torchdata]
      - name: ms-swift
        packages: [ms-swift==4.6.0, trl==0.29.1]
        needs: [addict, binpacking, dacite, datasets, json-repair, matplotlib, modelscope, tensorboard]
      - name: Unsloth
        packages: [unsloth==2026.10.9, unsloth-zoo==2026.12.13]
        needs: [datasets, hf-transfer, tyro]
      - name: AReaL
        packages: [areal==1.0.4]
        needs: [aiofiles, colorlog, datasets, flask, hydra-core, orjson, ray, tenacity, torchdata]
      - name: SkyRL
        packages: [skyrl==0.3.0]
        needs: [datasets, hydra-core, jaxtyping, orjson, ray]
      - name: TRL
        packages: [trl==1.20.0]
        needs: [datasets]

  sglang:
    ranges:
      - versions: ">=0.5.23,<1.1"
        patch_module: moelora_patches.sglang.versions.v0_5
        features: [expert LoRA, linear LoRA, diffusion models]
        tested:
          "0.5.23": {cpu: "torch 2.14"}
          "1.0.1": {cpu: "torch 2.15", gpu: "H100, torch 2.11, Triton 3.6"}
    families:
      - {name: Qwen3-MoE, model_type: qwen3_moe, cpu: &both ["0.5.23", "1.0.1"], gpu: &one ["1.0.1"]}
      - {name: GLM-4 MoE, model_type: glm4_moe, cpu: *both, note: Shared expert fused and separate}
      - {name: Qwen2-MoE, model_type: qwen2_moe, cpu: *both}
      - {name: GPT-OSS, model_type: gpt_oss, cpu: *both, note: Unquantised}
      - {name: Mixtral, model_type: mixtral, cpu: *both}
      - {name: OLMoE, model_type: olmoe, cpu: *both}
      - {name: Granite MoE, model_type: granitemoe, cpu: *both}
      - {name: DeepSeek-V2, model_type: deepseek_v2, cpu: *both}
      - {name: DeepSeek-V3, model_type: deepseek_v3, cpu: *both, note: Kimi K2 has the same class}
      - {name: GLM-4.7-Flash, model_type: glm4_moe_lite, cpu: *both}
      - {name: Qwen3.5-MoE, model_type: qwen3_5_moe, cpu: *both, note: "Text, with a stand-in for the delta rule"}
      - {name: LLaDA2, model_type: llada2_moe, cpu: *both, gpu: *one, note: Grouped and block routing}
    layouts:
      - {name: One device, cpu: *both, gpu: *one}
      - {name: Tensor parallel, cpu: *both, note: Two processes; Qwen3-MoE and GLM-4 MoE}
      - {name: Expert parallel, cpu: *both, note: Two processes; Qwen3-MoE and GLM-4 MoE}
      - {name: Pipeline parallel, cpu: *one, note: Two processes; Qwen3-MoE}
