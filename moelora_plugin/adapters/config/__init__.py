"""adapter_config.json: which fields are known, and the rank and scale that they give."""
