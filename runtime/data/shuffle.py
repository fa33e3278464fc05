"""A random order of any number of rows that takes no memory, and can be entered at any place."""

import hashlib

_ROUNDS = 8


def shuffled(index: int, count: int, *name: int) -> int:
    """What stands at `index` in the permutation of `range(count)` that `name` picks.

    A Feistel network permutes the numbers of an even count of bits. Applied again until its result is below `count`,
    which takes under four turns on average, it permutes `range(count)`.
    """
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    mask, key = (1 << half) - 1, repr(name).encode()
    while True:
        left, right = index >> half, index & mask
        for turn in range(_ROUNDS):
            noise = hashlib.blake2b(b"%b %d %d" % (key, turn, right), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        index = left << half | right
        if index < count:
            return index
