"""Small tools for tensors: their parts, files, dtypes and random numbers."""
