"""Attention, on the quickest kernel that its mask and its device allow."""
