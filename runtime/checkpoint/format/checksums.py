"""CRC-32 of files, in stretches, so that ranks can share the reading however few the files are."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from dscc.runtime.checkpoint.format.index import File

_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31  # zlib's, with the lowest power in the highest bit.


@dataclass(frozen=True)
class Stretch:
    name: str
    start: int
    stop: int


def stretches_of(files: Mapping[str, File], rank: int, world: int) -> Iterator[Stretch]:
    """A rank's equal share of the bytes of `files`, taken end to end."""
    total = sum(file.size for file in files.values())
    start, stop = total * rank // world, total * (rank + 1) // world
    for name, file in sorted(files.items()):
        if max(start, 0) < min(stop, file.size):
            yield Stretch(name, max(start, 0), min(stop, file.size))
        start, stop = start - file.size, stop - file.size


def measure(file: Path, start: int = 0, stop: int = 2**63) -> File:
    size = checksum = 0
    with file.open("rb", buffering=0) as stream:
        stream.seek(start)
        while chunk := stream.read(min(2**22, stop - start - size)):
            size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    return File(size, checksum)


def joined(parts: Iterable[File]) -> File:
    """The measure of stretches that follow each other, by zlib's `crc32_combine`, which Python lacks."""
    size = checksum = 0
    for part in parts:
        size, checksum = size + part.size, _shifted(checksum, part.size) ^ part.crc32
    return File(size, checksum)


def _shifted(checksum: int, count: int) -> int:
    """`checksum` times x to the power of the bits in `count` bytes."""
    power = _ONE >> 8
    while count and checksum:
        if count & 1:
            checksum = _times(checksum, power)
        power, count = _times(power, power), count >> 1
    return checksum


def _times(left: int, right: int) -> int:
    """The product of two polynomials, modulo the CRC's."""
    product = 0
    for bit in range(32):
        if left & (_ONE >> bit):
            product ^= right
        right = (right >> 1) ^ (_POLYNOMIAL if right & 1 else 0)
    return product
