"""`dscc train`."""
