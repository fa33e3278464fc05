"""Starts a job's processes on this machine."""
