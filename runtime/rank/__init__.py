"""A rank's share of a program: its module, weights, gradients and optimizer."""
