"""A reader for each layout in which trainers save expert LoRA. `built_in.py` lists them."""
