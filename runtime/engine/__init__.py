"""The ways to train a program on a rank: `Engine`, and the module for a plain loop."""
