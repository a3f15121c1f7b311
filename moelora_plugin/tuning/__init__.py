"""Which kernel path and tiles serve a layer: a tuned config, or else the rule."""
