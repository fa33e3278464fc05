"""`dscc export`."""
