"""Tokenises segments, in order: in this process, and on all cores once that has taken a while."""

import multiprocessing
import os
import signal
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import psutil

from dscc.runtime.data.encoding.encode import Encoder, Tally
from dscc.runtime.data.encoding.examples import SPAN
from dscc.runtime.data.encoding.token_files import PLACE, TOKEN
from dscc.runtime.data.encoding.tokenizer import BYTES
from dscc.runtime.data.encoding.tokens import IGNORED
from dscc.runtime.data.reading.records import Source
from dscc.runtime.data.store.segments import Cursor, Segment, segments

_SECONDS_ALONE = 3.0
_WORKER_BYTES = 2**30
"""The memory that a worker may take, most of it for the libraries."""
_STREAM_VOTERS = 2**14
_encoder: Encoder
"""In a worker."""


@dataclass(frozen=True)
class Encoded:
    """A segment's tokens. Places count from its own start."""

    arrays: dict[str, np.ndarray[Any, Any]]
    """The ids; for documents their ends; for examples their labels and spans."""
    kinds: dict[str, str]
    """Where its first "document" and its first "example" are, in the order in which they came."""
    tally: Tally
    after: Cursor


class Tokenising:
    """One pass over a source. Any number of workers gives the same tokens."""

    def __init__(self, source: Source, encoder: Encoder, *, is_stream: bool) -> None:
        self._source, self._encoder, self._is_stream = source, encoder, is_stream
        self._votes: dict[int, bool] = {}
        """For each part that has been asked, whether most of its completions carry on their prompts."""

    def encoded(self, cursor: Cursor, *, parallel: bool) -> Iterator[Encoded]:
        rest = segments(self._source, cursor, interleaved=self._is_stream)
        has_work = parallel and self._encoder.tokenizer_name not in (None, BYTES)  # Else reading is all there is to do.
        workers, started = _worker_count() if has_work else 1, time.monotonic()
        for segment in rest:
            yield self._here(segment)
            if workers > 1 and time.monotonic() - started >= _SECONDS_ALONE:
                yield from self._by_workers(rest, workers)

    def _by_workers(self, rest: Iterator[Segment], workers: int) -> Iterator[Encoded]:
        arguments = self._encoder, max(1, _cores() // workers)
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, arguments)
        try:
            first, *_ = [pool.submit(int) for _ in range(workers)]
            waiting = deque[tuple[Segment, Future[Encoded]]]()
            for segment in rest:
                if not first.done() or first.exception():  # They are still loading the tokenizer, or cannot.
                    yield self._here(segment)
                    continue
                waiting.append((segment, pool.submit(_in_worker, segment, self._votes)))
                if len(waiting) > 2 * workers:
                    yield self._result(*waiting.popleft())
            yield from (self._result(*entry) for entry in waiting)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _result(self, segment: Segment, future: Future[Encoded]) -> Encoded:
        """What a worker could not do is done here, where a vote can be taken, and a fault is raised as itself."""
        with suppress(Exception):
            return future.result()
        return self._here(segment)

    def _here(self, segment: Segment) -> Encoded:
        def vote() -> bool:
            if segment.part not in self._votes:
                voters = islice(self._source.each[segment.part].records(), _STREAM_VOTERS if self._is_stream else None)
                self._votes[segment.part] = self._encoder.most_carry_on(voters)
            return self._votes[segment.part]

        return _encoded(self._encoder, segment, vote)


def _encoded(encoder: Encoder, segment: Segment, vote: Callable[[], bool]) -> Encoded:
    ids, labels, spans, ends = array(TOKEN.char), array(TOKEN.char), [], []
    kinds, tally = dict[str, str](), Tally()
    for tokens in encoder.encode(segment.records, tally, vote):
        kinds.setdefault("document" if tokens.labels is None else "example", tokens.where)
        if tokens.labels is not None:
            # Nothing comes before a row's first token, so a causal model cannot predict it.
            wanted = np.flatnonzero(tokens.labels[encoder.causal :] != IGNORED) + encoder.causal
            first = wanted[0] if len(wanted) and len(tokens.ids) else -1
            spans.append((len(ids), len(tokens.ids), len(labels), len(tokens.labels), first))
            labels.frombytes(tokens.labels.astype(TOKEN).tobytes())
        ids.frombytes(tokens.ids.astype(TOKEN).tobytes())
        if tokens.labels is None and not tokens.goes_on:
            ends.append(len(ids))
    arrays = {"ids": np.frombuffer(ids, TOKEN), "labels": np.frombuffer(labels, TOKEN)}
    arrays |= {"spans": np.array(spans, SPAN), "ends": np.array(ends, PLACE)}
    return Encoded(arrays, kinds, tally, segment.after)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _worker_count() -> int:
    return int(min(_cores(), psutil.virtual_memory().available // _WORKER_BYTES))


def _start_worker(encoder: Encoder, threads: int) -> None:
    global _encoder
    _encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["RAYON_NUM_THREADS"] = str(threads)
    parent = multiprocessing.parent_process()
    assert parent
    exit_after(parent.join)
    encoder.stamp()  # Loads the tokenizer.


def _in_worker(segment: Segment, votes: dict[int, bool]) -> Encoded:
    return _encoded(_encoder, segment, lambda: votes[segment.part])


def exit_after(wait: Callable[[], object]) -> None:
    """End this process when `wait` returns, whatever it is doing. A parent that is killed cannot end it."""

    def watch() -> None:
        wait()
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
