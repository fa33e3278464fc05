"""Makes a step's loss and gradients independent of how its rows are divided."""
