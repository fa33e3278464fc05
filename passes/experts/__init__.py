"""Experts, found by their dataflow: `layers` finds them, `spread` assigns them to ranks, `reports` counts their load,
and `fusion` speeds up the way to them and back."""
