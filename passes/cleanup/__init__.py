"""Removes needless and repeated work."""
