"""Cuts a source into runs of records, which are tokenised apart, and after any of which reading can go on."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from dscc.runtime.data.encoding.columns import with_lone_column_as_text
from dscc.runtime.data.reading.records import Record, Shard, Source, size_of
from dscc.runtime.data.shuffle import shuffled
from dscc.runtime.spec.errors import DsccError

_SIZE, _STREAM_SIZE, _INTERLEAVED = 2**18, 2**19, 16
"""The last two are part of each stored run's order."""


@dataclass(frozen=True)
class Cursor:
    """A place in the reading of a source's shards."""

    begun: int = 0
    unfinished: tuple[tuple[int, int], ...] = ()
    """The number of each shard that is open, and how many of its records are read, from the next on."""
    size: int = 0
    """Of all that is read."""


@dataclass(frozen=True)
class Segment:
    part: int
    """Which `--data` it is of."""
    records: list[Record]
    after: Cursor


@dataclass
class _OpenShard:
    number: int
    read: int
    records: Iterator[Record]


def segments(source: Source, cursor: Cursor, *, interleaved: bool) -> Iterator[Segment]:
    """In the source's order, or else `interleaved`: its shards are shuffled, and several take turns."""
    shards = [(n, shard) for n, part in enumerate(source.each) for shard in _shards_of(part)]
    if interleaved:
        shards = [shards[shuffled(place, len(shards))] for place in range(len(shards))]
    most, together = (_STREAM_SIZE, _INTERLEAVED) if interleaved else (_SIZE, 1)

    def opened(number: int, read: int) -> _OpenShard:
        return _OpenShard(number, read, islice(shards[number][1](), read, None))

    turns, begun, total = deque(opened(*entry) for entry in cursor.unfinished), cursor.begun, cursor.size
    records, size, part = list[Record](), 0, 0
    while turns or begun < len(shards):
        while len(turns) < together and begun < len(shards):
            turns.append(opened(begun, 0))
            begun += 1
        shard = turns[0]
        if records and (size >= most or shards[shard.number][0] != part):
            total += size
            yield Segment(part, records, Cursor(begun, tuple((x.number, x.read) for x in turns), total))
            records, size = [], 0
        part = shards[shard.number][0]
        for record in shard.records:
            records.append(record)
            shard.read, size = shard.read + 1, size + size_of(record)
            if size >= most:
                turns.rotate(-1)
                break
        else:
            turns.popleft()
    if records:
        yield Segment(part, records, Cursor(begun, (), total + size))


def _shards_of(source: Source) -> list[Shard]:
    """The source's first record decides how the rows of all of them are read."""
    shards = source.shards()
    first = list(islice((record for shard in shards for record in shard()), 1))
    if not first:
        raise DsccError(f"{source.name} is empty")

    def after_the_first(shard: Shard) -> Shard:
        return lambda: islice(with_lone_column_as_text(chain(first, shard())), 1, None)

    return list(map(after_the_first, shards))
