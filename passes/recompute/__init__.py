"""Chooses what backward computes again, and what `torch.compile` gets."""
