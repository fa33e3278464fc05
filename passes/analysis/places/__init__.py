"""Follows each place of a row through the graph, to learn which token the loss has each place predict."""
