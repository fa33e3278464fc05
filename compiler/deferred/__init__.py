"""Weights that are read or drawn only when, and as far as, a rank needs them."""
