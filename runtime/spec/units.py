"""Quantities as dscc prints them."""

from rich import filesize


def show_bytes(count: float) -> str:
    """A number of bytes in decimal units, such as `65.8 GB`."""
    return filesize.decimal(round(count))
