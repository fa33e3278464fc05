"""What the compiler knows of each op."""
