"""The largest sizes that dscc takes. Beyond them lie typing mistakes, which would hang or fill the memory."""

ROWS = 2**24
"""In a step, or in an evaluation."""
MICRO_ROWS = 2**16
TOKENS = 2**24
"""In a row."""
PARAMETERS = 100_000
"""Tensors in a model. The largest published ones, with a matrix for each expert, have about 70,000."""
LAYERS = 4096
"""In a config of transformers."""
NESTING = 32
"""Of an argument's lists and dicts."""
