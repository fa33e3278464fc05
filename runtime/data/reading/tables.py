"""The rows of Parquet and Arrow, a few at a time, as they were before they shared a schema."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dscc.runtime.data.reading.hub_sets import reading
from dscc.runtime.data.reading.row_limit import too_large
from dscc.runtime.system.text_file import open_bytes

PARQUET_MARK, ARROW_MARK = b"PAR1", b"ARROW1"
_ROWS_AT_ONCE, _BUFFER = 64, 2**20


def table_rows(path: Path, limit: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Where each row is, and the row."""
    with reading(f"the data file {path}") as datasets, open_bytes(path, "data file") as file:
        schema, batches = _batches(file)
        features, count = datasets.Features.from_arrow_schema(schema), 0
        for part in _parts(batches, limit):
            if part.nbytes > limit:
                raise too_large(f"row {count + 1} of {path}", limit, "bytes")
            for row in part.to_pylist():
                count += 1
                yield f"row {count} of {path}", without_filler(features.decode_example(row), features)


def _batches(file: Any) -> tuple[Any, Iterable[Any]]:
    from pyarrow import ipc, parquet

    start = file.peek(len(ARROW_MARK))
    if start.startswith(PARQUET_MARK):
        table = parquet.ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False)
        return table.schema_arrow, table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
    if start.startswith(ARROW_MARK):
        table = ipc.open_file(file)
        return table.schema, map(table.get_batch, range(table.num_record_batches))
    stream = ipc.open_stream(file)
    return stream.schema, stream


def _parts(batches: Iterable[Any], limit: int) -> Iterator[Any]:
    """A few rows each, or one where they are large."""
    for batch in batches:
        for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
            part = batch.slice(start, _ROWS_AT_ONCE)
            yield from [part] if part.nbytes <= limit else (part.slice(row, 1) for row in range(part.num_rows))


def without_filler(row: Mapping[str, Any], features: Mapping[str, Any] | None) -> dict[str, Any]:
    """A column's objects all have the same keys, with a null where one had none. Such a key is dropped again."""
    return {name: _unfilled(value, features.get(name) if features else None) for name, value in row.items()}


def _unfilled(value: Any, feature: Any) -> Any:
    """Where `feature` says that a value was stored as JSON, its nulls are its own. None says nothing."""
    if isinstance(value, dict) and isinstance(feature, dict | None):
        return without_filler({key: x for key, x in value.items() if x is not None}, feature)
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
        return [_unfilled(item, inner) for item in value]
    return value
