# Which patch module serves which host versions. moelora reads this at start-up.
format: 1
hosts:
  vllm:
    - versions: ">=0.35.0,<0.36"
      patch_module: moelora_patches.vllm.v0_35
      tested: ["0.35.0"]
