"""All that `dscc explain` knows of a plan, as JSON data. The terminal and the page show the same."""

import linecache
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from dscc.commands.compile import pattern_of
from dscc.commands.explain.rewrites import token_rewrites
from dscc.commands.plan.run import describe_job, summary
from dscc.compiler.ir.graph import Line, Trace, info
from dscc.passes.sharding.reasons import why_replicated
from dscc.runtime.engine.program import Program
from dscc.runtime.spec.layout import Layout
from dscc.runtime.spec.topology import Axes
from dscc.schedules.planner.ledger import Transfer
from dscc.schedules.planner.prediction import Prediction
from dscc.schedules.planner.search import Planner

Entry = dict[str, Any]


def explanation(planner: Planner, prediction: Prediction, program: Program) -> Entry:
    job, plan, manifest = planner.job, prediction.choice.plan, program.manifest
    cuts, ranks = [path for path, _ in manifest.recipe.cuts], plan.topology.size(~Axes.PP)
    stages = [
        {
            "first_rank": index * ranks,
            "last_rank": (index + 1) * ranks - 1,
            "cut_after": cuts[index] if index < len(cuts) else None,
            "peak_bytes": round(stage.peak),
            "memory_bytes": {kind: round(size) for kind, size in stage.most.items()},
            "memory_at_peak_bytes": {kind: round(size) for kind, size in stage.memory.items()},
            "micro_batches_in_flight": stage.in_flight,
            "forward_seconds": stage.forward,
            "backward_seconds": stage.backward,
            "update_seconds": stage.update,
            "flops": stage.flops,
            "traffic": [*map(asdict, stage.traffic)],
        }
        for index, stage in enumerate(prediction.stages)
    ]
    return summary(prediction) | {
        "model": manifest.model,
        "job": describe_job(job, plan.world),
        "parameter_count": sum(math.prod(layout.shape) for layout in manifest.parameters),
        "limit_bytes": round(job.device.memory),
        "fits": prediction.peak <= job.device.memory,
        "micro_batches": prediction.micro_batches,
        "stages": stages,
        "parameters": [*_parameters(planner.trace, program)],
        "collectives": [*_collectives(planner, prediction)],
        "rewrites": [*token_rewrites(planner.trace, program)],
        "notes": list(manifest.notes),
    }


def _parameters(trace: Trace, program: Program) -> Iterator[Entry]:
    """Those that differ only in a layer's number share an entry."""
    manifest, groups = program.manifest, defaultdict[tuple[Any, ...], list[Layout]](list)
    split = {layout.name for layout in manifest.parameters if layout.assignment}
    reasons = (
        why_replicated(trace, split, manifest.plan.tp, derive=manifest.recipe.derive) if manifest.plan.tp > 1 else {}
    )
    for x in manifest.parameters:
        groups[pattern_of(x.name), x.shape, _layout(x), reasons.get(x.name)].append(x)
    for (pattern, shape, layout, reason), alike in groups.items():
        yield {
            "name": pattern if len(alike) > 1 else alike[0].name,
            "count": len(alike),
            "shape": list(shape),
            "layout": layout,
            "why_whole": reason,
            "stages": sorted({stage for x in alike for stage in x.stages}),
        }


def _layout(x: Layout) -> str:
    parts = [f"dim {x.dim} split, {x.assignment.shares} a rank" if x.assignment else "replicated"]
    if x.assignment and x.assignment.overlaps:
        parts.append("partly shared")
    if x.spread:
        parts.append(f"experts spread over {x.spread.ranks} ranks")
    if len(x.names) > 1:
        parts.append(f"tied to {pattern_of(x.names[1])}")
    if not x.trainable:
        parts.append("frozen")
    return ", ".join(parts)


def _collectives(planner: Planner, prediction: Prediction) -> Iterator[Entry]:
    column, groups = planner.column(prediction.choice), defaultdict[tuple[Any, ...], list[Transfer]](list)
    for x in planner.ledger(prediction.choice.plan).transfers.values():
        backward = x.collective.backward if x.backward else None
        groups[pattern_of(x.place.path), x.collective, backward, x.place.line, round(x.payload[column])].append(x)
    for (pattern, collective, backward, line, size), alike in groups.items():
        yield {
            "module": pattern if len(alike) > 1 else alike[0].place.path,
            "line": str(line) if line else None,
            "count": len(alike),
            "axis": collective.axis,
            "forward": collective.forward,
            "backward": backward,
            "bytes": size,
            "why": collective.why,
        }


def annotated_source(trace: Trace, program: Program) -> Iterator[tuple[str, str, str]]:
    """Each emitted line without its citation, the place that it cites, and the model's own line there."""
    records = [info(node) for node in trace.graph.nodes]
    places: set[Line | None] = {x.line for x in records} | {call.defined for x in records for call in x.scope}
    lines = {str(place): place for place in places if place}
    for text in program.source.splitlines():
        code, mark, comment = text.rpartition("  # ")
        remarks = comment.split(", ") if mark else []
        place = next((lines[remark] for remark in remarks if remark in lines), None)
        if place:
            rest = ", ".join(remark for remark in remarks if remark != str(place))
            uncited = code + mark + rest if rest else code
            yield uncited, str(place), _text_at(place)
        else:
            yield text, "", ""


def _text_at(place: Line) -> str:
    """Python places a function at its first decorator."""
    lines = (line.strip() for line in linecache.getlines(place.file)[place.number - 1 :])
    return next((line for line in lines if not line.startswith("@")), "")
