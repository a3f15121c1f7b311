"""`moelora convert`: write an adapter again, as per-expert or as fused PEFT."""
