"""`dscc explain`."""
