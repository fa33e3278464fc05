"""What a user does to a graph: patterns, passes of their own, and probes."""
