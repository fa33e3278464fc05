"""Finds what a loss reduces over the vocabulary, and computes it without the logits."""
