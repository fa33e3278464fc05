"""A compiled program, in memory and as a folder."""
