"""`dscc plan`."""
