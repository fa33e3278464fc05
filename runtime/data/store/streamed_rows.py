"""What a stream makes of each segment, since it has no table of all its examples to work on later."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dscc.runtime.data.encoding.examples import SPAN, labelled_within, pieces_of, sizes_of
from dscc.runtime.data.encoding.token_files import PLACE
from dscc.runtime.data.packing import pack

Arrays = dict[str, np.ndarray[Any, Any]]


@dataclass(frozen=True)
class StreamedRows:
    width: int
    """The tokens that a row takes."""
    overlap: int
    pack: bool

    def tables(self, arrays: Arrays, before: Mapping[str, int]) -> Arrays:
        """A segment's examples, and its packed rows. The files have so many entries `before` it."""
        spans = labelled_within(arrays["spans"], self.width)
        if not self.pack:
            return {"spans": spans}
        if not len(arrays["spans"]):  # A document that goes on in a later segment is split here.
            bounds = np.concatenate([[before["ids"]], arrays["ends"], [before["ids"] + len(arrays["ids"])]])
            pieces = pieces_of([(bounds[:-1], bounds[1:])], self.width, self.overlap)
            spans = np.concatenate([np.zeros(0, SPAN), *pieces])
        members, starts = np.zeros(0, PLACE), np.zeros(1, PLACE)
        if len(spans):
            members, starts = pack(sizes_of(spans).clip(max=self.width) - self.overlap, self.width - self.overlap)
        if before["starts"]:
            starts = starts[1:]  # The last row's end is there.
        return {"spans": spans, "members": members + before["spans"], "starts": starts + before["spans"]}
