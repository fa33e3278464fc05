"""`--profile`: a trace of some steps for each rank, in the format of Chrome and Perfetto.

A block names its own forward pass (`runtime/rank/block.py`). Backward has no calls to name, so its spans are added to
the trace afterwards: each of autograd's nodes carries the sequence number of the op that made it.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.profiler import record_function

from dscc.runtime.comm.hosts import hosts
from dscc.runtime.rank.block import FORWARD
from dscc.runtime.spec.errors import RunError
from dscc.runtime.spec.terminal import say
from dscc.runtime.train.run_folder import RunFolder

Event = dict[str, Any]

_NODE = "autograd::engine::evaluate_function: "
_NUMBER = "Sequence number"


class Profiler:
    """Every rank calls each method."""

    def __init__(self, steps: range, folder: RunFolder | None, rank: int) -> None:
        self._steps, self._folder, self._rank = steps, folder, rank
        self._profile: torch.profiler.profile | None = None
        self._last = 0

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        if number not in self._steps:
            yield
            return
        if self._profile is None:
            self._profile = torch.profiler.profile(record_shapes=True)  # With the device's kernels.
            self._profile.start()
        self._last = number
        with record_function(f"step {number}"):
            yield

    def write(self, *, next_step: int | None = None) -> None:
        """Ends the trace and writes it, unless the `next_step` belongs to it too."""
        if self._profile is None or next_step in self._steps:
            return
        profile, self._profile = self._profile, None
        assert self._folder, "a run that is profiled has a folder"
        stem = self._folder.path / "profile" / f"steps-{self._steps.start}-{self._last}-rank"
        with hosts().patiently():
            profile.stop()
            _export(profile, Path(f"{stem}-{self._rank}.json"))
        if self._rank == 0:
            say(f"wrote a trace for each rank to {stem}-*.json; Perfetto opens it")


def _export(profile: torch.profiler.profile, file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(file))
        trace = json.loads(file.read_bytes())
        trace["traceEvents"] += backward_spans(trace["traceEvents"])
        file.write_text(json.dumps(trace), encoding="utf-8")
    except OSError as error:
        raise RunError(f"cannot write {file}: {error.strerror}") from error


def backward_spans(events: Iterable[Event]) -> list[Event]:
    """A span over each unbroken series of autograd's nodes that one forward call of a module has made."""
    timed = [x for x in events if x.get("ph") == "X" and x.get("cat") in ("cpu_op", "user_annotation")]
    timed.sort(key=lambda event: (event["ts"], -event["dur"]))
    makers = dict(_calls_by_number(timed))
    spans: list[Event] = []
    by_thread = defaultdict[int, dict[int, Event]](dict)
    for node in (x for x in timed if x["name"].startswith(_NODE) and _NUMBER in x["args"]):
        earlier, current = by_thread[node["tid"]], dict[int, Event]()
        for call in makers.get(node["args"][_NUMBER], ()):
            span = earlier.get(id(call))
            if span is None:
                name = call["name"].removesuffix(FORWARD) + " backward"
                span = node | {"name": name, "cat": "user_annotation", "args": {}}
                spans.append(span)
            span["dur"] = round(_end(node) - span["ts"], 3)
            current[id(call)] = span
        by_thread[node["tid"]] = current
    return spans


def _calls_by_number(events: list[Event]) -> Iterator[tuple[int, list[Event]]]:
    """Each op's sequence number, with the calls of modules around it. Of ops with one number, the last made the node.

    What is recomputed inside backward makes no node that runs.
    """
    by_thread = defaultdict[int, list[Event]](list)
    for event in events:
        around = by_thread[event["tid"]]
        while around and _end(around[-1]) <= event["ts"]:
            around.pop()
        if event["name"].endswith(FORWARD) or event["name"].startswith(_NODE):
            around.append(event)
        elif _NUMBER in event.get("args", {}) and not any(x["name"].startswith(_NODE) for x in around):
            yield event["args"][_NUMBER], list(around)


def _end(event: Event) -> float:
    return float(event["ts"] + event["dur"])
