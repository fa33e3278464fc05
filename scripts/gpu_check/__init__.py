"""The code of `scripts/gpu-check`. Its own process imports neither torch nor dscc, which may lack packages."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent.parent


class CheckError(Exception):
    """Something that the user must correct before any part can run."""
