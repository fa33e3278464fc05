"""`dscc verify`."""
