"""The time and the memory of a step: a graph's costs, on a device, as DeepSpeed runs it with AdamW."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dscc.compiler.ir.ops.costs import EXCHANGE, GATHER, REDUCE, SCATTER, SEND, sent_share
from dscc.runtime.config.zero import default_bucket, least_alone
from dscc.runtime.data.lengths import Lengths
from dscc.runtime.data.packing import Packed
from dscc.runtime.data.rows import Padded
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
_AXES = {"tp": Axes.TP, "cp": Axes.CP, "ep": Axes.EP, "dp": REPLICAS, "expert dp": EXPERT_REPLICAS, "pp": Axes.PP}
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
    rows: Padded | Packed | None = None
    """The data, if its examples have lengths of their own. Without it, every place holds a token and a label."""

    @cached_property
    def lengths(self) -> Lengths | None:
        return Lengths(self.rows, self.batch) if self.rows else None


@dataclass(frozen=True)
class Choice:
    plan: Plan
    micro_batch: int
    recompute: Recompute


@dataclass(frozen=True)
class Traffic:
    """What one rank sends in a step, along one axis and by one kind of collective."""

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


def predict(job: Job, choice: Choice, workloads: Sequence[Workload], mean: int, largest: int) -> Prediction:
    """The time and the memory of a step with `choice`, from each stage's workload.

    `mean` and `largest` are the places of the choice's average and largest micro-batch in the arrays of `workloads`.
    The first gives the time, and the second the memory.
    """
    count = job.batch // choice.plan.data_size // choice.micro_batch
    stages = _stages(job, choice.plan, workloads, mean, count)
    if largest != mean:
        pairs = zip(stages, _stages(job, choice.plan, workloads, largest, count), strict=True)
        stages = [replace(stage, memory=fullest.memory, most=fullest.most) for stage, fullest in pairs]
    micro_batch_seconds = [stage.forward + stage.backward for stage in stages]
    slowest = max(micro_batch_seconds)
    waiting = sum(micro_batch_seconds) - slowest
    seconds = count * slowest + waiting + max(stage.update for stage in stages)
    return Prediction(choice, count, tuple(stages), seconds, waiting / seconds)


def _stages(job: Job, plan: Plan, workloads: Sequence[Workload], column: int, count: int) -> list[Stage]:
    received = [0.0, *(float(workload.sent[column]) for workload in workloads)]
    stages = []
    for index, workload in enumerate(workloads):
        in_flight = min(len(workloads) - index, count)
        stages.append(_Rank(job, plan, workload, column, count, in_flight, received[index]).stage())
    return stages


class _Rank:
    """The costs of one rank of a stage, which runs `count` micro-batches in a step."""

    def __init__(
        self, job: Job, plan: Plan, workload: Workload, column: int, count: int, in_flight: int, received: float
    ) -> None:
        self._job, self._plan, self._workload, self._column = job, plan, workload, column
        self._count, self._in_flight = count, in_flight
        self._received, self._sent = received, float(workload.sent[column])
        self._dp = plan.replicas
        least_zero = 0 if job.dtype == "float32" else 1  # 16-bit training always runs under ZeRO.
        self._zero = max(plan.zero or 0, least_zero)
        self._in_place = job.accumulates and self._zero < 2
        """Whether a micro-batch's gradients are added to the earlier ones as they are made. ZeRO-2 takes those away."""
        self._itemsize = 4 if job.dtype == "float32" else 2
        trained = sum(parameter.elements for parameter in workload.parameters if parameter.trainable)
        self._bucket = job.bucket or default_bucket(self._dp, int(trained))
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
            axis = "expert dp" if parameter.expert else "dp"
            size = parameter.elements * parameter.itemsize
            self._held[axis] += size
            self._trained[axis] += size if parameter.trainable else 0
        self._share = sum(size / self._partitions(axis) for axis, size in self._trained.items())
        """The bytes of the parameters that this rank updates."""

    def stage(self) -> Stage:
        workload, column = self._workload, self._column
        forward, backward = self._micro_batch_seconds()
        moments = list(self._moments())
        memory = max(moments, key=lambda kinds: sum(kinds.values()))
        most = {kind: max(moment[kind] for moment in moments) for kind in memory}
        most["activations"] = float(self._live().max())
        flops = float(workload.forward[FLOPS, column] + workload.backward[FLOPS, column]) * self._count
        update = self._update()
        return Stage(memory, most, self._in_flight, forward, backward, update, flops, tuple(self._traffic.values()))

    def _micro_batch_seconds(self) -> tuple[float, float]:
        """The seconds of one micro-batch's forward and of its backward, with their communication."""
        workload, column, device = self._workload, self._column, self._job.device
        times = [self._computing(workload.forward), self._computing(workload.backward)]
        trained = self._trained.total()
        # Adding a micro-batch's gradients to the earlier ones, and ZeRO's copies into and out of its bucket.
        accesses = 1 if self._in_place else 3
        adding = trained * self._summed * accesses * (self._count - 1) / self._count
        copying = {2: 6 * trained, 3: 2 * trained + 2 * self._small}.get(self._zero, 0)
        times[1] += (adding + copying) / device.bandwidth
        for (axis, kind, backward), entry in workload.messages.items():
            count, payload = entry[0, column], entry[1, column]
            times[backward] += self._send(axis, kind, payload, count, self._count)
        for backward, size in ((False, self._sent), (True, self._received)):
            if size:
                times[backward] += self._send("pp", SEND, size, 1, self._count)
        overlaps = device.accelerator and self._zero == 3  # ZeRO-3 prefetches and reduces on other streams.
        for backward, seconds in zip((False, True), self._zero_traffic(), strict=True):
            times[backward] = max(times[backward], seconds) if overlaps else times[backward] + seconds
        return times[0], times[1]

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
        kept_gathered = int(_REUSED / 2 * self._itemsize)
        released = Counter({"dp": max(self._held.total() - kept_gathered, 0)})
        gathering = self._replicas(GATHER, self._held, self._count)
        gathering_again = self._replicas(GATHER, released, self._count)
        return gathering + hooks, reducing + gathering_again + 2 * hooks

    def _update(self) -> float:
        """The seconds from the end of the last backward to the end of the step."""
        seconds = 0.0
        if self._workload.tied:
            seconds += self._send("pp", REDUCE, self._workload.tied * self._summed, 1, 1)
        if self._zero < 2:
            seconds += self._replicas(REDUCE, self._trained, 1)
        if self._zero in (1, 2):
            seconds += self._replicas(GATHER, self._trained, 1)
        # Gradients are flattened, scaled and copied back; ZeRO also moves its share to and from fp32.
        copies = 6 * self._trained.total() if self._zero < 2 and self._dp > 1 else 0
        bytes_an_element = _ADAM_TRAFFIC + 24 if self._zero else _ADAM_TRAFFIC
        elements = self._share / self._itemsize
        return seconds + (copies + elements * bytes_an_element) / self._job.device.bandwidth

    def _replicas(self, kind: str, sizes: Counter[str], times: int) -> float:
        """The seconds that it takes to gather parameters of these `sizes`, or to sum their gradients."""
        bucket = (self._bucket if self._zero else _PLAIN_BUCKET) * self._itemsize
        wider = 1 if kind == GATHER else self._sent_wider
        messages = ((axis, size * wider, math.ceil(size / bucket)) for axis, size in sizes.items() if size)
        return sum(self._send(axis, kind, payload, count, times) for axis, payload, count in messages)

    def _partitions(self, axis: str) -> int:
        """Into how many parts ZeRO divides the parameters that are replicated along `axis`."""
        ranks, _ = self._group(axis)
        return ranks if self._zero else 1

    def _group(self, axis: str) -> tuple[int, int]:
        """How many ranks a group along `axis` has, and how far apart their numbers are."""
        topology, axes = self._plan.topology, _AXES[axis]
        ranks = 2 if axes is Axes.PP else topology.size(axes)  # A stage talks to one neighbour at a time.
        return ranks, topology.stride(axes)

    def _send(self, axis: str, kind: str, payload: float, count: float, times: int) -> float:
        """The seconds of `count` collectives over `payload` bytes in all, which happen so many `times` in a step."""
        device = self._job.device
        ranks, stride = self._group(axis)
        if ranks == 1:
            return 0
        per_node = device.ranks_a_node(self._plan.world)
        extent = self._plan.world if axis == "pp" else ranks * stride
        between_nodes = extent > per_node
        if between_nodes:
            link = device.between_nodes
        elif axis == "tp" and device.tp_link:
            link = device.tp_link
        else:
            link = device.within_node
        bandwidth = link.by_kind.get(kind, link.bandwidth)
        if between_nodes and kind not in (EXCHANGE, SEND):  # Rings use the network cards of all of a node's members.
            cards = max(per_node // stride, 1)
            bandwidth = min(bandwidth * cards, device.within_node.bandwidth)
        sent = float(payload) * sent_share(kind, ranks)
        seconds = sent / bandwidth + float(count) * link.latency * math.log2(ranks)
        old = self._traffic.get((axis, kind)) or Traffic(axis, kind, between_nodes, 0, 0, 0)
        self._traffic[axis, kind] = replace(
            old,
            count=old.count + float(count) * times,
            sent=old.sent + sent * times,
            seconds=old.seconds + seconds * times,
        )
        return seconds

    def _live(self) -> Array:
        """At each op of backward, the activations of all micro-batches in flight, and the gradients under way."""
        workload = self._workload
        at_the_cuts = (self._in_flight + 1) * self._sent + self._received
        waiting = (self._in_flight - 1) * workload.kept[self._column] + at_the_cuts
        live: Array = workload.live[:, self._column] + waiting
        if self._count == 1 or not self._in_place:
            terms = workload.terms
            if self._zero < 3:
                terms = terms + workload.late[:, self._column]
            live = live + terms
        return live

    def _moments(self) -> Iterator[dict[str, float]]:
        """The memory at the worst op of backward, while gradients are reduced, and while the optimizer steps."""
        if self._zero < 2:
            yield from self._moments_with_full_gradients()
        else:
            yield from self._moments_with_sharded_gradients()
        if self._zero:
            yield self._moment(self._gradients_in_update(), 0)

    def _moment(
        self, gradients: float, buffers: float, activations: float = 0, gathered: float = 0
    ) -> dict[str, float]:
        """The memory by kind: these bytes, the parameters and the optimizer's state."""
        held = self._held.total()
        parameters = held / self._dp + gathered if self._zero == 3 else held
        # ZeRO-3 updates fp32 parameters where they lie.
        has_masters = self._zero > 0 and (self._zero, self._itemsize) != (3, 4)
        states = 3 if has_masters else 2
        return {
            "parameters": float(parameters),
            "gradients": float(gradients),
            "optimizer": self._fp32_share() * states,
            "activations": float(activations),
            "buffers": float(buffers),
        }

    def _fp32_share(self) -> float:
        """The bytes of an fp32 copy of the parameters that this rank updates."""
        return 4 * self._share / self._itemsize

    def _zero_bucket(self) -> int:
        """The bytes of ZeRO's bucket, or 0 where it has none."""
        has_bucket = self._zero > 1 or (self._zero == 1 and self._dp > 1)
        return self._bucket * self._itemsize if has_bucket else 0

    def _reduced_at_once(self) -> float:
        """The most bytes of gradients that the replicas reduce in one collective."""
        if self._dp == 1:
            return 0
        bucket = self._zero_bucket() or _PLAIN_BUCKET * self._itemsize
        return min(self._trained.total(), bucket)

    def _moments_with_full_gradients(self) -> Iterator[dict[str, float]]:
        """The memory in backward and while gradients are reduced, without ZeRO and at ZeRO-1."""
        trained, summed, bucket = self._trained.total(), self._summed, self._zero_bucket()
        live = self._live()
        gradients = self._workload.unread
        if self._count > 1:
            gradients = np.full(gradients.shape, float(trained * summed))
        worst = (live + gradients).argmax()
        yield self._moment(gradients[worst], bucket * summed, live[worst])

        reduced_share = self._share if bucket else 0
        bucket_copies = summed + self._sent_wider if self._plan.pp > 1 else summed
        flattened = 0 if self._zero else self._reduced_at_once()
        yield self._moment((trained + reduced_share) * summed, bucket * bucket_copies + flattened)

    def _moments_with_sharded_gradients(self) -> Iterator[dict[str, float]]:
        """The memory in backward and at its last reduction, at ZeRO-2 and 3; at ZeRO-3, in forward too."""
        workload, zero, itemsize = self._workload, self._zero, self._itemsize
        held, bucket, reduced = self._held.total(), self._zero_bucket(), self._reduced_at_once()
        most_gathered = min(held, _REUSED * itemsize) if zero == 3 else 0
        gathered = (held - workload.unread).clip(max=most_gathered)
        kept = self._share * self._summed if zero == 3 or self._count > 1 else 0
        if zero == 3:  # Going forwards, it also has what comes next.
            ahead = (gathered + _PREFETCHED * itemsize).clip(max=most_gathered)
            forward = workload.live[:, self._column]
            worst = (forward + ahead).argmax()
            yield self._moment(kept, 0, forward[worst], ahead[worst])

        # ZeRO-2 makes its bucket at the first gradient. Once that is full it makes a tensor for this pass's share,
        # unless it is adding to a wider one.
        passing = self._share if zero == 2 and self._summed == 1 else 0
        begun, flushed = workload.unread > 0, workload.unread > bucket
        gradients = kept + np.where(flushed, passing, 0)
        if zero == 3:  # It has no bucket: the gradients themselves wait until they would fill one.
            pending = workload.unread.clip(max=bucket)
            copied = min(reduced, self._small)
        else:
            pending = np.where(begun, bucket, 0)
            copied = reduced
        if self._sent_wider > 1:
            copied += reduced * self._sent_wider
        buffers = pending + np.where(flushed, copied, 0)
        live = self._live()
        worst = (live + gathered + gradients + buffers).argmax()
        yield self._moment(gradients[worst], buffers[worst], live[worst], gathered[worst])
        yield self._moment(kept + passing, pending.max() + copied)

    def _gradients_in_update(self) -> float:
        """The bytes of the gradients that ZeRO holds while the optimizer steps."""
        share, summed, fp32_share = self._share, self._summed, self._fp32_share()
        needs_widening = self._itemsize * summed < 4
        if self._zero == 3:
            widened = min(fp32_share, 4 * _SUB_GROUP) if needs_widening else 0
            return share * summed + widened
        if self._zero == 2 and summed > 1:  # That sum is the flat tensor that the optimizer takes.
            return fp32_share
        widened = fp32_share if needs_widening else 0
        return 2 * share * summed + widened  # The share is flattened, and then widened.


def timeline(prediction: Prediction) -> list[list[tuple[float, float, bool]]]:
    """Each stage's passes, one forward then one backward: when each starts and ends, and whether it is backward."""
    stages, count = prediction.stages, prediction.micro_batches
    orders = [_one_forward_one_backward(stage.in_flight, count) for stage in stages]
    ends: dict[tuple[int, int, bool], float] = {}
    passes: list[list[tuple[float, float, bool]]] = [[] for _ in stages]
    while len(ends) < 2 * count * len(stages):
        for index, (stage, order, own) in enumerate(zip(stages, orders, passes, strict=True)):
            for micro, backward in order[len(own) : len(own) + 2]:
                source = index + 1 if backward else index - 1
                ready = ends.get((source, micro, backward)) if 0 <= source < len(stages) else 0
                if ready is None:
                    break
                free = own[-1][1] if own else 0
                start = max(ready, free)
                end = start + (stage.backward if backward else stage.forward)
                ends[index, micro, backward] = end
                own.append((start, end, backward))
    return passes


def _one_forward_one_backward(in_flight: int, count: int) -> list[tuple[int, bool]]:
    """A stage's passes in order: the micro-batch of each, and whether it is backward."""
    order = [(micro, False) for micro in range(in_flight)]
    for micro in range(count):
        order.append((micro, True))
        if micro + in_flight < count:
            order.append((micro + in_flight, False))
    return order
