"""Spares the work that the loss does not need: on padding, on places without a label, and on a shared prefix."""
