"""Which ops may run on a list of tokens, and which places that list must have. `liveness` puts the parts together."""
