"""Groups of ranks and their collectives, on the device and on the host."""
