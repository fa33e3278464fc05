"""The time and the memory of a step: a graph's costs, on a device, as DeepSpeed runs it with AdamW."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dscc.compiler.ir.ops.costs import EXCHANGE, GATHER, REDUCE, SCATTER, SEND, sent_share
from dscc.runtime.config.zero import default_bucket, least_alone
from dscc.runtime.spec.plan import Plan
from dscc.runtime.spec.topology import EXPERT_REPLICAS, REPLICAS, Axes
from dscc.runtime.spec.tuning import Recompute
from dscc.schedules.planner.devices import Device
from dscc.schedules.planner.ledger import BYTES, FLOPS, OPS, Array, Workload

# DeepSpeed's defaults, in elements: what it reduces at once without ZeRO, and what ZeRO-3 keeps gathered for
# backward, gathers ahead, and updates at once.
_PLAIN_BUCKET, _REUSED, _PREFETCHED, _SUB_GROUP = 5e8, 1e9, 5e7, 1e9
_HOOK_OPS = 20
"""About how many ops' time ZeRO takes to reduce, gather or release one parameter."""
_AXES = {"tp": Axes.TP, "ep": Axes.EP, "dp": REPLICAS, "expert dp": EXPERT_REPLICAS, "pp": Axes.PP}
_ADAM_TRAFFIC = 32
"""The bytes read and written for each element by the norm and by a fused update."""


@dataclass(frozen=True)
class Job:
    device: Device
    dtype: str
    batch: int
    length: int | None
    """None for a model that takes no tokens."""
    bucket: int | None = None
    """The elements that ZeRO reduces at once, if not the default."""
    accumulates: bool = True


@dataclass(frozen=True)
class Choice:
    plan: Plan
    micro_batch: int
    recompute: Recompute


@dataclass(frozen=True)
class Traffic:
    """Of one rank, in a step."""

    axis: str
    kind: str
    between_nodes: bool
    count: float
    sent: float
    seconds: float


@dataclass(frozen=True)
class Stage:
    memory: dict[str, float]
    """By kind, at the moment when their sum is largest."""
    most: dict[str, float]
    """By kind, at that kind's own peak."""
    in_flight: int
    forward: float
    backward: float
    """The seconds for one micro-batch."""
    update: float
    flops: float
    traffic: tuple[Traffic, ...]

    @property
    def peak(self) -> float:
        return sum(self.memory.values())


@dataclass(frozen=True)
class Prediction:
    choice: Choice
    micro_batches: int
    stages: tuple[Stage, ...]
    seconds: float
    bubble: float
    """The share of the step in which the busiest stage waits for the pipeline to fill and to drain."""

    @property
    def peak(self) -> float:
        return max(stage.peak for stage in self.stages)


def predict(job: Job, choice: Choice, workloads: Sequence[Workload], column: int) -> Prediction:
    """`column` is the place of the choice's micro-batch in the arrays of `workloads`."""
    count = job.batch // (choice.plan.dp or 1) // choice.micro_batch
    received = [0.0, *(float(workload.sent[column]) for workload in workloads)]
    stages = tuple(
        _Rank(job, choice.plan, workload, column, count, min(len(workloads) - index, count), received[index]).stage()
        for index, workload in enumerate(workloads)
    )
    each = [stage.forward + stage.backward for stage in stages]
    waiting = sum(each) - max(each)
    seconds = count * max(each) + waiting + max(stage.update for stage in stages)
    return Prediction(choice, count, stages, seconds, waiting / seconds)


class _Rank:
    def __init__(
        self, job: Job, plan: Plan, workload: Workload, column: int, count: int, in_flight: int, received: float
    ) -> None:
        self._job, self._plan, self._workload, self._column = job, plan, workload, column
        self._count, self._in_flight = count, in_flight
        self._received, self._sent = received, float(workload.sent[column])
        self._dp = plan.dp or 1
        self._zero = max(plan.zero or 0, job.dtype != "float32")
        self._in_place = job.accumulates and self._zero < 2
        """Whether a micro-batch's gradients are added to the earlier ones as they are made. ZeRO-2 takes those away."""
        self._itemsize = 4 if job.dtype == "float32" else 2
        self._bucket = job.bucket or default_bucket(self._dp)
        self._summed = 4 // self._itemsize if count > 1 else 1
        """How much larger than its parameter a gradient is, which several micro-batches are summed into in fp32."""
        self._sent_wider = 4 // self._itemsize if self._dp > 1 else 1
        """The same, while the replicas sum it."""
        self._traffic: dict[tuple[str, str], Traffic] = {}
        least = least_alone(accelerator=job.device.accelerator)
        self._small = sum(x.elements * x.itemsize for x in workload.parameters if x.trainable and x.elements < least)
        """The bytes of the gradients that ZeRO-3 copies together before it reduces them."""
        self._held, self._trained = Counter[str](), Counter[str]()
        """The parameters' bytes, by the axis along which they are replicated."""
        for parameter in workload.parameters:
            axis, size = "expert dp" if parameter.expert else "dp", parameter.elements * parameter.itemsize
            self._held[axis] += size
            self._trained[axis] += size * parameter.trainable
        self._share = sum(size / (self._group(axis)[0] if self._zero else 1) for axis, size in self._trained.items())
        """The bytes of the parameters that this rank updates."""

    def stage(self) -> Stage:
        workload, column, device = self._workload, self._column, self._job.device
        times = [self._computing(workload.forward), self._computing(workload.backward)]
        trained = self._trained.total()
        # Adding a micro-batch's gradients to the earlier ones, and ZeRO's copies into and out of its bucket.
        adding = trained * self._summed * (1 if self._in_place else 3) * (self._count - 1) / self._count
        copying = {2: 6 * trained, 3: 2 * trained + 2 * self._small}.get(self._zero, 0)
        times[1] += (adding + copying) / device.bandwidth
        for (axis, kind, backward), entry in workload.messages.items():
            times[backward] += self._send(axis, kind, entry[1, column], entry[0, column], self._count)
        for backward, size in ((False, self._sent), (True, self._received)):
            times[backward] += self._send("pp", SEND, size, 1, self._count) if size else 0
        for backward, seconds in zip((False, True), self._zero_traffic(), strict=True):
            # ZeRO-3 prefetches and reduces on other streams.
            hidden = device.accelerator and self._zero == 3
            times[backward] = max(times[backward], seconds) if hidden else times[backward] + seconds
        moments = list(self._moments())
        memory = max(moments, key=lambda kinds: sum(kinds.values()))
        most = {kind: max(moment[kind] for moment in moments) for kind in memory}
        most["activations"] = float(self._live().max())
        flops = float(workload.forward[FLOPS, column] + workload.backward[FLOPS, column]) * self._count
        update = self._update()
        return Stage(memory, most, self._in_flight, times[0], times[1], update, flops, tuple(self._traffic.values()))

    def _computing(self, totals: Array) -> float:
        device, mine = self._job.device, totals[:, self._column]
        matmuls = mine[FLOPS] / device.flops[self._job.dtype]
        return float(matmuls + mine[BYTES] / device.bandwidth + mine[OPS] * device.op_seconds)

    def _zero_traffic(self) -> tuple[float, float]:
        """The seconds of what ZeRO sends for each micro-batch, in forward and in backward."""
        if self._zero < 2:
            return 0, 0
        reducing = self._replicas(SCATTER if self._zero == 3 else REDUCE, self._trained, self._count)
        hooks = _HOOK_OPS * len(self._workload.parameters) * self._job.device.op_seconds
        reducing += hooks
        if self._zero == 2:
            return 0, reducing
        again = Counter({"dp": max(self._held.total() - int(_REUSED / 2 * self._itemsize), 0)})
        gathering = self._replicas(GATHER, self._held, self._count)
        return gathering + hooks, reducing + self._replicas(GATHER, again, self._count) + 2 * hooks

    def _update(self) -> float:
        seconds = self._send("pp", REDUCE, self._workload.tied * self._summed, 1, 1) if self._workload.tied else 0
        seconds += self._replicas(REDUCE, self._trained, 1) if self._zero < 2 else 0
        seconds += self._replicas(GATHER, self._trained, 1) if self._zero in (1, 2) else 0
        # Gradients are flattened, scaled and copied back; ZeRO also moves its share to and from fp32.
        copies = 6 * self._trained.total() * (self._zero < 2 and self._dp > 1)
        elements = self._share / self._itemsize
        return seconds + (copies + elements * (_ADAM_TRAFFIC + 24 * bool(self._zero))) / self._job.device.bandwidth

    def _replicas(self, kind: str, sizes: Counter[str], times: int) -> float:
        """The seconds that it takes to gather parameters of these `sizes`, or to sum their gradients."""
        bucket = (self._bucket if self._zero else _PLAIN_BUCKET) * self._itemsize
        wider = 1 if kind == GATHER else self._sent_wider
        messages = ((axis, size * wider, math.ceil(size / bucket)) for axis, size in sizes.items() if size)
        return sum(self._send(axis, kind, payload, count, times) for axis, payload, count in messages)

    def _group(self, axis: str) -> tuple[int, int]:
        """How many ranks it has, and how far apart their numbers are."""
        topology, axes = self._plan.topology, _AXES[axis]
        ranks = 2 if axes is Axes.PP else topology.size(axes)  # A stage talks to one neighbour at a time.
        return ranks, topology.stride(axes)

    def _send(self, axis: str, kind: str, payload: float, count: float, times: int) -> float:
        """The seconds of `count` collectives over `payload` bytes in all, which happen so many `times` in a step."""
        device, (ranks, stride) = self._job.device, self._group(axis)
        if ranks == 1:
            return 0
        per_node = device.ranks_a_node(self._plan.world)
        far = (self._plan.world if axis == "pp" else ranks * stride) > per_node
        link = device.between_nodes if far else (axis == "tp" and device.tp_link) or device.within_node
        bandwidth = link.by_kind.get(kind, link.bandwidth)
        if far and kind not in (EXCHANGE, SEND):  # Rings use the network cards of all of a node's members.
            bandwidth = min(bandwidth * max(per_node // stride, 1), device.within_node.bandwidth)
        sent = float(payload) * sent_share(kind, ranks)
        seconds = sent / bandwidth + float(count) * link.latency * math.log2(ranks)
        old = self._traffic.get((axis, kind)) or Traffic(axis, kind, far, 0, 0, 0)
        totals = old.count + float(count) * times, old.sent + sent * times, old.seconds + seconds * times
        self._traffic[axis, kind] = Traffic(axis, kind, far, *totals)
        return seconds

    def _live(self) -> Array:
        """At each op of backward, the activations of all micro-batches in flight, and the gradients under way."""
        workload = self._workload
        at_the_cuts = (self._in_flight + 1) * self._sent + self._received
        waiting = (self._in_flight - 1) * workload.kept[self._column] + at_the_cuts
        terms = workload.terms + workload.late[:, self._column] * (self._zero < 3)
        live: Array = workload.live[:, self._column] + waiting + terms * (self._count == 1 or not self._in_place)
        return live

    def _moments(self) -> Iterator[dict[str, float]]:
        """The memory at the worst op of backward, while gradients are reduced, and while the optimizer steps."""
        workload, zero, share, itemsize = self._workload, self._zero, self._share, self._itemsize
        held, trained, wide = self._held.total(), self._trained.total(), 4 * share / itemsize
        bucket = self._bucket * itemsize if zero > 1 or (zero and self._dp > 1) else 0
        filled = min(trained, bucket or _PLAIN_BUCKET * itemsize) * (self._dp > 1)
        summed, sent_wider = self._summed, self._sent_wider
        masters = zero > 0 and (zero, itemsize) != (3, 4)  # ZeRO-3 updates fp32 parameters where they lie.

        def moment(gradients: float, buffers: float, activations: float = 0, gathered: float = 0) -> dict[str, float]:
            return {
                "parameters": float(held / self._dp + gathered if zero == 3 else held),
                "gradients": float(gradients),
                "optimizer": wide * (2 + masters),
                "activations": float(activations),
                "buffers": float(buffers),
            }

        live = self._live()
        if zero < 2:
            gradients = workload.unread if self._count == 1 else workload.unread * 0 + trained * summed
            worst = (live + gradients).argmax()
            yield moment(gradients[worst], bucket * summed, live[worst])
            buckets = bucket * (summed + sent_wider * (self._plan.pp > 1))
            yield moment((trained + share * bool(bucket)) * summed, buckets + (0 if zero else filled))
        else:
            most = min(held, _REUSED * itemsize) * (zero == 3)
            gathered = (held - workload.unread).clip(max=most)
            kept = share * summed * (zero == 3 or self._count > 1)
            # ZeRO-2 makes its bucket at the first gradient. Once that is full it makes a tensor for this pass's share,
            # unless it is adding to a wider one.
            passing = share * (zero == 2 and summed == 1)
            if zero == 3:  # Going forwards, it also has what comes next.
                ahead, forward = (gathered + _PREFETCHED * itemsize).clip(max=most), workload.live[:, self._column]
                worst = (forward + ahead).argmax()
                yield moment(kept, 0, forward[worst], ahead[worst])
            begun, flushed = workload.unread > 0, workload.unread > bucket
            gradients = kept + passing * flushed
            # ZeRO-3 has no bucket: the gradients themselves wait until they would fill one.
            pending = workload.unread.clip(max=bucket) if zero == 3 else bucket * begun
            copied = min(filled, self._small) if zero == 3 else filled
            copied += filled * sent_wider * (sent_wider > 1)
            buffers = pending + copied * flushed
            worst = (live + gathered + gradients + buffers).argmax()
            yield moment(gradients[worst], buffers[worst], live[worst], gathered[worst])
            yield moment(kept + passing, pending.max() + copied)
        if zero == 3:
            yield moment(share * summed + min(wide, 4 * _SUB_GROUP) * (itemsize * summed < 4), 0)
        elif zero == 2 and summed > 1:  # That sum is the flat tensor that the optimizer takes.
            yield moment(wide, 0)
        elif zero:  # The share is flattened, and then widened.
            yield moment(2 * share * summed + wide * (itemsize * summed < 4), 0)


def timeline(prediction: Prediction) -> list[list[tuple[float, float, bool]]]:
    """Each stage's passes, one forward then one backward: when each starts and ends, and whether it is backward."""
    stages, count = prediction.stages, prediction.micro_batches
    orders = []
    for stage in stages:
        order = [(micro, False) for micro in range(stage.in_flight)]
        for micro in range(count):
            order += [(micro, True), *[(micro + stage.in_flight, False)] * (micro + stage.in_flight < count)]
        orders.append(order)
    done, passes = dict[tuple[int, int, bool], float](), [list[tuple[float, float, bool]]() for _ in stages]
    while len(done) < 2 * count * len(stages):
        for index, (stage, order, own) in enumerate(zip(stages, orders, passes, strict=True)):
            for micro, backward in order[len(own) : len(own) + 2]:
                source = index + 1 if backward else index - 1
                ready = done.get((source, micro, backward)) if 0 <= source < len(stages) else 0
                if ready is None:
                    break
                start = max(ready, own[-1][1] if own else 0)
                done[index, micro, backward] = end = start + (stage.backward if backward else stage.forward)
                own.append((start, end, backward))
    return passes
