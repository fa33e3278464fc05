"""Runs the parts of a model that the graph does not show, with their state and their backward code."""
