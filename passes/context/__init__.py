"""Context parallelism. The token passes have put ops on lists; these give each rank a share of those."""
