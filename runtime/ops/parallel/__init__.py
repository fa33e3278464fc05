"""The ops of tensor and sequence parallelism."""
