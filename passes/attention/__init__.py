"""Finds attention, and gives it a fused kernel."""
