"""Quantities as dscc prints and reads them."""

import re
from decimal import Decimal

from rich import filesize

_POWERS = {"": 0, "K": 3, "M": 6, "B": 9, "T": 12}
_COUNT = re.compile(
    r"((?:[0-9]{1,3}(?:[,_][0-9]{3}){1,5}|[0-9]{1,18})(?:\.[0-9]{1,12})?(?:E\+?[0-9]{1,2})?) ?([KMBT]?)"
)


def parse_count(text: str) -> int | None:
    """A whole number such as `2000000`, `2,000,000`, `2e6` or `1.5B`. None for any other text."""
    match = _COUNT.fullmatch(text.strip().upper())
    if not match:
        return None
    count = Decimal(match[1].replace(",", "")).scaleb(_POWERS[match[2]])
    return int(count) if count == int(count) and count < 10**18 else None


def show_count(count: int) -> str:
    """Such as `512`, `65.5K` or `1.25B`."""
    rounded = float(f"{count:.3g}")
    suffix = next((suffix for suffix, power in reversed(_POWERS.items()) if rounded >= 10**power), "")
    return f"{rounded / 10 ** _POWERS[suffix]:g}{suffix}"


def show_bytes(count: float) -> str:
    """A number of bytes in decimal units, such as `65.8 GB`."""
    return filesize.decimal(round(count))
