"""A random order of any number of rows that takes no memory, and can be entered at any place."""

import hashlib
from functools import lru_cache

_ROUNDS = 8


def shuffled(index: int, count: int, *name: int) -> int:
    """What stands at `index` in the permutation of `range(count)` that `name` picks.

    A Feistel network permutes the numbers of an even count of bits. Applied again until its result is below `count`,
    which takes under four turns on average, it permutes `range(count)`.
    """
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    mask, rounds = (1 << half) - 1, _rounds(repr(name))
    while True:
        left, right = index >> half, index & mask
        for keyed in rounds:
            noise = keyed.copy()
            noise.update(b"%d" % right)
            left, right = right, left ^ (int.from_bytes(noise.digest()) & mask)
        index = left << half | right
        if index < count:
            return index


@lru_cache(256)
def _rounds(name: str) -> list[hashlib.blake2b]:
    """A hash for each round, which has taken in all but the number. A copy is quicker than a new one."""
    return [hashlib.blake2b(f"{name} {turn} ".encode(), digest_size=8) for turn in range(_ROUNDS)]
