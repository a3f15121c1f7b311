"""`moelora verify`: score the same prompts through the engine and through transformers."""
