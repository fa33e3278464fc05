"""A data file, and the reader that its format and its data card call for."""

import glob
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dscc.runtime.data.reading.formats import Format, start_of
from dscc.runtime.data.reading.hub_sets import builder_of, reading
from dscc.runtime.data.reading.json_rows import json_rows
from dscc.runtime.data.reading.spreadsheets import Header, find_header, spreadsheet_rows, title_lines
from dscc.runtime.data.reading.tables import table_rows, without_filler
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.text_file import UNPACKERS

_OWN_OPTIONS = {"field", "sep", "delimiter"}
"""Those of a data card that the readers here obey. With any other, `datasets` reads the file."""


@dataclass(frozen=True)
class DataFile:
    path: Path
    format: Format
    options: Mapping[str, Any]
    """The data card's."""
    limit: int
    """Of the size of a row."""

    @property
    def is_one_document(self) -> bool:
        return self.format is Format.PROSE and not self._for_datasets

    @property
    def size(self) -> int:
        """About the bytes of its text."""
        is_packed = self.format is Format.PARQUET or self.path.suffix.lower() in UNPACKERS
        return self.path.stat().st_size * (3 if is_packed else 1)

    def rows(self) -> Iterator[tuple[str, Any]]:
        """Where each row is, and the row."""
        if self._for_datasets:
            return self._rows_by_datasets()
        if self.format is Format.JSON:
            return json_rows(self.path, self.options.get("field"), self.limit)
        if self.format is Format.SPREADSHEET:
            return spreadsheet_rows(self.path, self._header, self.limit)
        return table_rows(self.path, self.limit)

    def notes(self) -> Iterator[str]:
        """Notes on what of the file is not read."""
        if self.format is not Format.SPREADSHEET or self._for_datasets:
            return
        if title := title_lines(start_of(self.path)[0], self._header):
            yield f"{self.path} has its header on line {self._header.line}; not reading {title[0][:60]!r} above it"

    @cached_property
    def _header(self) -> Header:
        start, _ = start_of(self.path)
        if start.lstrip().startswith("```"):
            raise DsccError(f"{self.path} starts with the code fence of a Markdown page", "remove its lines of ```")
        header = find_header(start, self.options.get("sep") or self.options.get("delimiter"))
        if header is None:
            raise DsccError(f"{self.path} has no header", "name its columns in its first row, as in prompt,completion")
        return header

    @cached_property
    def _for_datasets(self) -> dict[str, Any]:
        """The arguments of its builder, or none if a reader here will do."""
        if self.options.keys() <= _OWN_OPTIONS:
            return {}
        file = {"data_files": glob.escape(str(self.path.absolute()))}
        with reading(f"the data file {self.path}"), builder_of(self.format.value, None, None, **file) as builder:
            known = {key: value for key, value in self.options.items() if hasattr(builder.config, key)}
        if known.keys() <= _OWN_OPTIONS:
            return {}
        if self.format is Format.SPREADSHEET:
            known = {"keep_default_na": False, "sep": "\t" if ".tsv" in self.path.name.lower() else ","} | known
        return known | file

    def _rows_by_datasets(self) -> Iterator[tuple[str, Any]]:
        with (
            reading(f"the data file {self.path}"),
            builder_of(self.format.value, None, None, **self._for_datasets) as builder,
        ):
            rows = builder.as_streaming_dataset("train")
            for number, row in enumerate(rows, 1):
                yield f"row {number} of {self.path}", without_filler(row, rows.features)
