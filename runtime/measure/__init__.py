"""Measures this machine: the speed of its kernels and links, and the memory of tensors."""
