"""Whether each row of a batch is computed by itself. It changes nothing in the graph."""
