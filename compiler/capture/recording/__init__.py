"""Turns the ops that a model runs into nodes."""
