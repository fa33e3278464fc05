"""DeepSpeed configs, read and settled against a plan. `resolve` is the way in."""
