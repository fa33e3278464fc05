"""The tensors that a model is traced on, and what stands in for torch's functions meanwhile."""
