"""Shows that a model's Python state cannot make it differ from its graph."""
