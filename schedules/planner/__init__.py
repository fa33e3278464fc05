"""Predicts the time and memory of plans, and ranks them."""
