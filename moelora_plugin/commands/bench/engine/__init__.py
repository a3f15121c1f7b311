"""The engine level: real servers, with and without LoRA, taking turns on one GPU."""
