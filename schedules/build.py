"""The order of the passes: from a schedule and a plan to a program."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch.fx import Graph

from dscc.compiler.capture.model import sealed_layers
from dscc.compiler.emit.source import Emitted, emit
from dscc.compiler.ir.graph import Call, Mode, Stored, Trace
from dscc.passes.analysis.cost import training_flops
from dscc.passes.attention.rewrite import replace_attention
from dscc.passes.cleanup.sharing import share_fixed_values, share_repeated_values
from dscc.passes.cleanup.simplify import merge_slices, simplify
from dscc.passes.experts.batched import sort_batched_experts
from dscc.passes.experts.fusion import fuse_routes
from dscc.passes.experts.layers import find_layers, named_counts
from dscc.passes.experts.reports import add_reports
from dscc.passes.experts.spread import Spreads, spread_experts
from dscc.passes.experts.waits import count_rows_first
from dscc.passes.fusion.accumulation import accumulate_in_place
from dscc.passes.fusion.head import fuse_head
from dscc.passes.fusion.kernels import fuse_norms, fuse_rotations
from dscc.passes.fusion.overlap import bucket_sums, fuse_entries
from dscc.passes.fusion.siblings import fuse_siblings
from dscc.passes.loss.additive import weigh_loss
from dscc.passes.loss.gates import Gating, add_gates
from dscc.passes.loss.own_backward import require_whole_gradients, show_true_gradients
from dscc.passes.loss.own_state import note_own_state
from dscc.passes.loss.prelude import extract_prelude
from dscc.passes.pipeline.cuts import balanced_cuts, layers_of
from dscc.passes.pipeline.stages import split_stages
from dscc.passes.recompute.marks import mark_modules
from dscc.passes.recompute.selective import recompute_cheap_ops
from dscc.passes.sharding.agreement import agree_on_decisions
from dscc.passes.sharding.derive import Split
from dscc.passes.sharding.rewrite import Assignments, shard
from dscc.passes.sharding.sequence.rewrite import slice_sequence
from dscc.passes.user.probes import Probe, add_probes
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.plan import Plan
from dscc.runtime.spec.tuning import Recompute, Rewrite, Tuning
from dscc.schedules import constraints
from dscc.schedules.schedule import Schedule

Observer = Callable[[str, Graph], None]
"""Called with the name of each pass and the graph after it."""
Cut = tuple[str, int]

_STAGE_PASSES: dict[Rewrite, Callable[[Graph, Mapping[str, Stored]], None]] = {
    Rewrite.SIBLINGS: fuse_siblings,
    Rewrite.OVERLAP: lambda stage, _: fuse_entries(stage),
    Rewrite.BUCKETS: lambda stage, _: bucket_sums(stage),
    Rewrite.SPLITS: lambda stage, _: merge_slices(stage),
    Rewrite.ACCUMULATION: accumulate_in_place,
}


@dataclass(frozen=True)
class Placement:
    """Where the parameters lie. A further graph of the same model must work with that."""

    cuts: tuple[Cut, ...]
    assignments: Assignments


@dataclass(frozen=True)
class Lowered:
    """One graph, taken through all passes."""

    trace: Trace
    prelude: Graph
    stages: list[Graph]
    placement: Placement
    spreads: Spreads
    experts: dict[str, int]
    """How many each routed layer has."""
    emitted: Emitted
    probes: list[Probe]
    gating: Gating


@dataclass(frozen=True)
class Options:
    derive: bool = True
    placement: Placement | None = None
    observe: Observer = lambda name, graph: None
    probe: bool = False
    """Whether the program shows its values, for a diagnosis."""
    any_plan: bool = False
    """Whether the graph is prepared once for all the plans that the planner weighs."""


def prepare(schedule: Schedule, captured: Trace, plan: Plan, options: Options) -> tuple[Trace, Graph]:
    """The passes that come before anything is split. Returns the graph and its prelude."""
    derive, observe = options.derive, options.observe
    trace = captured.copy()
    splits = constraints.splits(schedule, derive=derive)
    _note_steps(schedule, trace, plan)
    observe("capture", trace.graph)

    simplify(trace)
    observe("simplify", trace.graph)

    kernels = constraints.attention_kernels(schedule, derive=derive and schedule.enabled(Rewrite.ATTENTION))
    found = replace_attention(trace, kernels, split=plan.tp > 1 or options.any_plan)
    if not found and any(step.method == "replace_attention" for step in schedule.steps):
        trace.note("replace_attention found no attention")
    observe("attention", trace.graph)

    if schedule.enabled(Rewrite.SHARING):
        share_fixed_values(trace)
        share_repeated_values(trace)
        observe("sharing", trace.graph)

    model = schedule.traced.source.module
    weigh_loss(trace, model)
    note_own_state(trace, model)
    show_true_gradients(trace, model)
    prelude = extract_prelude(trace)
    observe("prelude", prelude)
    if schedule.enabled(Rewrite.HEAD):
        fuse_head(trace, lambda head: plan.tp == 1 or splits.of(head) is not Split.ROWS)
    observe("loss", trace.graph)

    if schedule.enabled(Rewrite.ROUTES):
        fuse_routes(trace)
    return trace, prelude


def lower(schedule: Schedule, captured: Trace, plan: Plan, options: Options) -> Lowered:
    derive, given, observe = options.derive, options.placement, options.observe
    trace, prelude = prepare(schedule, captured, plan, options)
    _mark_layers(trace, schedule.tuning)
    splits = constraints.splits(schedule, derive=derive)
    if plan.ep > 1:
        sort_batched_experts(trace)
    sealed = sealed_layers(schedule.traced.source.module)
    layers = find_layers(trace, sealed)
    flops = training_flops(trace)
    calls = cuts_for(schedule, trace, plan, derive) if given is None else [Call(*cut, "", None) for cut in given.cuts]
    counts = add_reports(trace, layers)
    gating = add_gates(trace, sealed)
    spreads = spread_experts(trace, layers, counts, plan.ep) if plan.ep > 1 else {}
    if layers:
        observe("experts", trace.graph)

    assignments = shard(trace, plan.tp, splits, given.assignments if given else None) if plan.tp > 1 else {}
    if plan.tp > 1:
        require_whole_gradients(trace)
        agree_on_decisions(trace)
    observe("sharding", trace.graph)

    if not options.probe:  # A diagnosis names the model's own ops.
        fuse_kernels(trace, schedule.tuning, observe)

    if plan.sp and plan.tp > 1:
        slice_sequence(trace, plan.tp)
        observe("sequence", trace.graph)

    if layers:
        count_rows_first(trace.graph)
        observe("waits", trace.graph)
    if schedule.tuning.recompute is Recompute.SELECTIVE:
        recompute_cheap_ops(trace, layers_of(trace))
        observe("selective", trace.graph)

    probes = add_probes(trace) if options.probe else []
    stages = split_stages(trace, calls)
    for index, stage in enumerate(stages):
        observe(f"stage{index}", stage)
        for rewrite, run in _STAGE_PASSES.items():
            if schedule.enabled(rewrite):
                run(stage, trace.stored)
                observe(rewrite.value, stage)

    title = f"{trace.name}, compiled by dscc for {plan}. Every rank runs this file."
    emitted = emit(trace, prelude, stages, flops, title)
    placement = Placement(tuple((call.path, call.turn) for call in calls), assignments)
    return Lowered(trace, prelude, stages, placement, spreads, named_counts(layers), emitted, probes, gating)


def fuse_kernels(trace: Trace, tuning: Tuning, observe: Observer = lambda name, graph: None) -> None:
    """After sharding, which may split a norm's own dim."""
    for rewrite, run in ((Rewrite.NORMS, fuse_norms), (Rewrite.ROTARY, fuse_rotations)):
        if tuning.enabled(rewrite):
            run(trace)
            observe(rewrite.value, trace.graph)


def _mark_layers(trace: Trace, tuning: Tuning) -> None:
    modes = [Mode.RECOMPUTED] * (tuning.recompute is Recompute.FULL) + [Mode.COMPILED] * tuning.torch_compile
    for mode in modes:
        if not mark_modules(trace, {call.path for call in layers_of(trace)}.__contains__, mode):
            raise DsccError(f"{trace.name} has no layers to be {mode.value}", "leave the option out")


def _note_steps(schedule: Schedule, trace: Trace, plan: Plan) -> None:
    if plan.sp and plan.tp == 1:
        trace.note("sp is skipped: the plan has tp1")
    axes = {"cut_pipeline": ("pp", plan.pp)} | {split.value: ("tp", plan.tp) for split in Split}
    for step in schedule.steps:
        axis, degree = axes.get(step.method, ("", 0))
        if degree == 1:
            trace.note(f"{step} is skipped: the plan has {axis}1")


def cuts_for(schedule: Schedule, trace: Trace, plan: Plan, derive: bool, *, whole_layers: bool = False) -> list[Call]:
    """`whole_layers` is for a graph whose layers will be given a mode, and have none yet."""
    if plan.pp == 1:
        return []
    given = constraints.cuts(schedule, trace)
    if len(given) >= plan.pp or (len(given) < plan.pp - 1 and not derive):
        raise DsccError(
            f"pp{plan.pp} needs {plan.pp - 1} cut{'s' * (plan.pp > 2)}, and the schedule makes {len(given)}",
            *(step.line for step in schedule.steps if step.method == "cut_pipeline"),
            f"use pp{len(given) + 1}, or change the cuts",
        )
    return balanced_cuts(trace, plan.pp, given, inner=schedule.enabled(Rewrite.INNER_CUTS) and not whole_layers)
