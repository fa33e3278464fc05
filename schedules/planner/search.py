"""Ranks the ways to run a model. It is sharded once for each tp and ep, and all else is read off those graphs."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from sympy import divisors

from dscc.compiler.capture.collector import uncollected
from dscc.compiler.capture.example import token_format
from dscc.compiler.capture.model import sealed_layers
from dscc.compiler.ir.graph import ROWS, Call, Trace, info, shape
from dscc.compiler.ir.ops.queries import written
from dscc.passes.experts.batched import sort_batched_experts
from dscc.passes.experts.layers import find_layers
from dscc.passes.experts.reports import add_reports
from dscc.passes.experts.spread import spread_experts
from dscc.passes.pipeline.cuts import layers_of
from dscc.passes.pipeline.stages import split_stages
from dscc.passes.sharding.agreement import agree_on_decisions
from dscc.passes.sharding.rewrite import shard
from dscc.passes.sharding.sequence.rewrite import slice_sequence
from dscc.runtime.rank.optimizer import limits_of
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.plan import Plan
from dscc.runtime.spec.tuning import Recompute
from dscc.schedules import constraints
from dscc.schedules.build import Options, cuts_for, fuse_kernels, prepare
from dscc.schedules.planner.devices import show_bytes
from dscc.schedules.planner.ledger import Ledger, Work
from dscc.schedules.planner.prediction import Choice, Job, Prediction, predict
from dscc.schedules.schedule import Schedule

T = TypeVar("T")
MOST_DEVICES = 2**14


@dataclass(frozen=True)
class Ranking:
    """Each plan is there once, with the micro-batch and the recomputation that suit it best."""

    fitting: list[Prediction]
    """The quickest first."""
    too_big: list[Prediction]
    """Each at its smallest, and the smallest first."""
    out: dict[str, list[str]]
    """For each reason, the parts of plans that it rules out."""


@dataclass(frozen=True)
class Fixed:
    """What the user has chosen already."""

    micro_batch: int | None = None
    recompute: Recompute | None = None
    zero: int | None = None


class Planner:
    def __init__(self, schedule: Schedule, job: Job, fixed: Fixed, *, derive: bool = True) -> None:
        if job.batch % (fixed.micro_batch or 1):
            raise DsccError(f"--micro-batch {fixed.micro_batch} does not divide the batch of {job.batch} rows")
        self.job, self._schedule, self._fixed, self._derive = job, schedule, fixed, derive
        self._known: dict[Hashable, Any] = {}
        self._constraints = constraints.splits(schedule, derive=derive)
        with uncollected():
            self._trace, _ = prepare(schedule, schedule.traced.training, Plan(), Options(derive, any_plan=True))
            routed = self._trace.copy()
            sort_batched_experts(routed)
            self._sealed = sealed_layers(schedule.traced.source.module)
            self._experts = math.gcd(*(layer.count for layer in find_layers(routed, self._sealed))) or 1
            # This also sets the estimates that the cuts depend on.
            self._routed = bool(find_layers(self._trace, self._sealed))
            self._layers = layers_of(self._trace)
        changing = {call for node in self._trace.graph.nodes if written(node) for call in info(node).scope}
        self._repeatable = bool(self._layers) and changing.isdisjoint(self._layers)
        if fixed.recompute is Recompute.FULL and not self._repeatable:
            raise DsccError(f"{self._trace.name} has no layers that can run twice", "use --recompute none")
        self._optimizer = limits_of(schedule.traced.source.optimizer, schedule.traced.source.module.named_parameters())
        self._changes_buffers = any(map(written, self._trace.graph.nodes))
        self._sizes: list[int] = [fixed.micro_batch] if fixed.micro_batch else [*map(int, divisors(job.batch))]
        if all(size.name != ROWS for size in self._trace.hints):  # The graph tells nothing of other numbers of rows.
            self._sizes = [next((len(x) for x in schedule.traced.example.values() if x.ndim), 1)]
            if fixed.micro_batch not in (None, *self._sizes):
                raise DsccError(
                    f"{self._trace.name} was traced for {self._sizes[0]} rows, not {fixed.micro_batch}",
                    "leave --micro-batch out, or give the example that many rows",
                )

    def rank(self, devices: int) -> Ranking:
        fitting, too_big, out = list[Prediction](), list[Prediction](), dict[str, list[str]]()

        def reject(part: str, reason: str) -> None:
            if part not in out.setdefault(reason, []):
                out[reason].append(part)

        for plan in self._plans(devices, reject):
            try:
                best = self.best_for(plan)
            except DsccError as error:
                reject(str(replace(plan, zero=None)), str(error).partition("\n")[0])
                continue
            if plan.sp and self.ledger(plan) is self.ledger(replace(plan, sp=False)):
                reject("sp", "no sequence leads from one split projection to the next")
            else:
                (fitting if best.peak <= self.job.device.memory else too_big).append(best)
        return Ranking(sorted(fitting, key=lambda x: x.seconds), sorted(too_big, key=lambda x: x.peak), out)

    def require_fit(self, devices: int) -> Ranking:
        ranking, limit = self.rank(devices), self.job.device.memory
        if ranking.fitting:
            return ranking
        if not ranking.too_big:
            reasons = (f"{', '.join(parts)}: {reason}" for reason, parts in ranking.out.items())
            raise DsccError(f"no plan runs {self._trace.name} on {devices} devices", *reasons)
        least, enough = ranking.too_big[0], None if self.job.device.shared_memory else self._fewest(devices)
        raise DsccError(
            f"no plan fits {self._trace.name} on {devices} x {self.job.device.title}",
            f"the smallest, {least.choice.plan}, needs {show_bytes(least.peak)} a device, "
            f"which is {show_bytes(least.peak - limit)} more than the {show_bytes(limit)} for tensors",
            f"the fewest devices that would do are {enough.world}: {enough}, with --batch {self.job.batch}"
            if enough
            else "more processes would share the same memory"
            if self.job.device.shared_memory
            else f"no number of devices would do with --batch {self.job.batch}",
            f"it needs less with {'--dtype bf16, ' * (self.job.dtype == 'float32')}--lora or a shorter --seq-len",
        )

    def best_for(self, plan: Plan) -> Prediction:
        """The quickest way to run `plan` that fits, or else the smallest."""
        rows, spare = divmod(self.job.batch, plan.dp or 1)
        sizes = [(column, size) for column, size in enumerate(self._sizes, 1) if rows % size == 0]
        if spare or not sizes:
            each = f" in micro-batches of {self._sizes[0]}" * (self._sizes[0] > 1)
            raise DsccError(f"the batch of {self.job.batch} rows cannot be dealt evenly{each}", "change --batch or dp")
        free = [x for x in Recompute if self._repeatable or x is not Recompute.FULL]
        options = []
        for recompute in free if self._fixed.recompute is None else (self._fixed.recompute,):
            works = self._works(plan, recompute)
            for column, size in sizes:
                options.append(predict(self.job, Choice(plan, size, recompute), works, column))
                if options[-1].peak > self.job.device.memory and size < rows // 2:
                    break
        fitting = [option for option in options if option.peak <= self.job.device.memory]
        return min(fitting, key=lambda x: x.seconds) if fitting else min(options, key=lambda x: x.peak)

    def ledger(self, plan: Plan) -> Ledger:
        whole, sliced = self._once((plan.tp, plan.ep), lambda: self._ledgers(plan))
        return sliced if plan.sp and sliced else whole

    @property
    def trace(self) -> Trace:
        """The graph before anything is split."""
        return self._trace

    def column(self, choice: Choice) -> int:
        return self._sizes.index(choice.micro_batch) + 1

    def _plans(self, devices: int, reject: Callable[[str, str], None]) -> Iterator[Plan]:
        per_node, layers = self.job.device.per_node, max(len(self._layers), 1)
        if not self._repeatable:
            reject("--recompute full", "the model has no layers that can run twice")
        for tp in map(int, divisors(devices)):
            if tp > per_node or (devices > per_node and per_node % tp):
                reject(f"tp{tp}", f"its collectives in every layer would leave a node of {per_node} devices")
                continue
            for pp in map(int, divisors(devices // tp)):
                dp = devices // tp // pp
                if pp > layers:
                    reject(f"pp{pp}", f"the model has {layers} layer{'s' * (layers > 1)}")
                elif self.job.batch % dp:
                    reject(f"dp{dp}", f"it does not divide the batch of {self.job.batch} rows")
                else:
                    for ep in map(int, divisors(math.gcd(dp, self._experts))):
                        for sp in (False, True)[: 1 + (tp > 1)]:
                            yield from self._stages(Plan(tp=tp, pp=pp, dp=dp, ep=ep, sp=sp), reject)

    def _stages(self, plan: Plan, reject: Callable[[str, str], None]) -> Iterator[Plan]:
        """The plan with each ZeRO stage that makes a difference."""
        narrow = self.job.dtype != "float32"
        useful = range(narrow, 4) if plan.dp != 1 else (0,)
        if narrow and self._fixed.zero is None:
            reject("zero0", f"in {self.job.dtype} it runs as zero1")
        for zero in useful if self._fixed.zero is None else (self._fixed.zero,):
            if refusal := self._optimizer(plan.tp > 1 or zero > 0 or narrow, plan.pp > 1):
                reject(str(replace(plan, zero=zero or None, sp=False)), refusal)
            elif zero > 1 and plan.pp > 1:
                reject(f"zero{zero} with pp", "DeepSpeed cannot run that")
            elif zero == 3 and plan.ep > 1:
                reject("zero3 with ep", "DeepSpeed cannot run that")
            else:
                yield replace(plan, dp=None if plan.dp == 1 and plan.world > 1 else plan.dp, zero=zero or None)

    def _fewest(self, devices: int) -> Plan | None:
        """The plan that fits on the fewest devices, of more than `devices`."""
        job, stored = self.job, self._trace.stored.values()
        state = sum(math.prod(x.shape) * (x.dtype.itemsize + 12 * x.trainable) for x in stored if x.parameter)
        first = max(devices + 1, math.ceil(state / job.device.memory))

        def fits(plan: Plan) -> bool:
            try:
                return self.best_for(plan).peak <= job.device.memory
            except DsccError:
                return False

        # If the most that each axis can do is not enough, nothing between is.
        rows, layers = min(job.batch // self._sizes[0] or 1, MOST_DEVICES), max(len(self._layers), 1)
        spread = {"dp": rows, "ep": math.gcd(rows, self._experts), "pp": layers}
        ends: list[dict[str, Any]] = [{"dp": rows, "zero": 3}, spread | {"zero": 1}, spread, {"pp": layers}, {}]
        utmost = (Plan(tp=int(tp), sp=True, **end) for tp in reversed(divisors(job.device.per_node)) for end in ends)
        if first > MOST_DEVICES or not (enough := next(filter(fits, utmost), None)):
            return None
        plans = (plan for count in range(first, enough.world + 1) for plan in self._plans(count, lambda *_: None))
        return next(filter(fits, plans), None)

    def _works(self, plan: Plan, recompute: Recompute) -> list[Work]:
        whole_layers = recompute is Recompute.FULL or self._schedule.tuning.torch_compile
        cuts: Sequence[Call] = self._once(("cuts", plan.pp, whole_layers), partial(self._cuts, plan, whole_layers))
        return self.ledger(plan).stages(cuts, recompute)

    def _cuts(self, plan: Plan, whole_layers: bool) -> list[Call]:
        cuts = cuts_for(self._schedule, self._trace, plan, self._derive, whole_layers=whole_layers)
        if cuts and self._changes_buffers:
            split_stages(self._trace, cuts)  # It refuses a buffer that two stages would change.
        return cuts

    @uncollected()
    def _ledgers(self, plan: Plan) -> tuple[Ledger, Ledger | None]:
        """Without sp, and with it if that changes anything."""
        trace, spreads = self._trace.copy(), {}
        if plan.ep > 1:
            sort_batched_experts(trace)
        if self._routed or plan.ep > 1:
            layers = find_layers(trace, self._sealed)
            counts = add_reports(trace, layers)
            spreads = spread_experts(trace, layers, counts, plan.ep) if plan.ep > 1 else {}
        if plan.tp > 1:
            shard(trace, plan.tp, self._constraints)
            agree_on_decisions(trace)
        fuse_kernels(trace, self._schedule.tuning)
        batches, accelerator = self._batches(trace), self.job.device.accelerator
        ledger = partial(Ledger, trace, batches, spreads, self._layers, accelerator=accelerator)
        if plan.tp == 1:
            return ledger(), None
        whole = ledger()
        slice_sequence(trace, plan.tp)
        return whole, ledger() if any(info(node).along for node in trace.graph.nodes) else None

    def _batches(self, trace: Trace) -> list[dict[Any, int]]:
        """The sizes of each micro-batch, after one of two rows, on which the ops are tried."""
        traced, sizes = self._schedule.traced, {}
        if (tokens := token_format(traced.source.module, traced.example)) and self.job.length:
            ids = next(node for node in trace.graph.find_nodes(op="placeholder") if node.target == tokens.ids)
            sizes = {size: self.job.length for size in shape(ids)[1:2] if size in trace.hints}
        return [sizes | {size: rows for size in trace.hints if size.name == ROWS} for rows in (2, *self._sizes)]

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, or the refusal that it ended in."""
        if key not in self._known:
            try:
                self._known[key] = make()
            except DsccError as error:
                self._known[key] = error
        if isinstance(found := self._known[key], DsccError):
            raise found
        return found  # type: ignore[no-any-return]
