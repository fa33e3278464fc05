"""Takes the model out of a training script, without running its training."""
