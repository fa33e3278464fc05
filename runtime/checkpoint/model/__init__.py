"""What a checkpoint records of its model, so that an export needs nothing else."""
