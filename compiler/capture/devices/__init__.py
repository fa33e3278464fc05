"""Traces a model for a type of device that need not be there."""
