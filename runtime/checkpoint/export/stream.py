"""Sends a running engine's weights to a sampler, a tensor at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from dscc.runtime.checkpoint.export.published import Tensors, conversion_groups, converted, tie_as_trained
from dscc.runtime.checkpoint.export.record import Record
from dscc.runtime.checkpoint.export.source import Source
from dscc.runtime.checkpoint.failures import together
from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.rank.weights import listed
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.tensors.fp32 import kept_in_fp32

Sampler = nn.Module | Callable[[Tensors], Any]
Gather = Callable[[str, list[int]], Tensor | None]
"""Takes a tensor's stored name and the ranks that are to get it. Every rank calls it, and those get the tensor."""

_ACTION = "send the weights to the sampler"


class WeightStream:
    """The order in which a model's tensors travel, which every rank works out alike."""

    def __init__(self, record: Record, dtype: torch.dtype | None, *, merge: bool) -> None:
        self._at_hand: dict[str, Tensor] = {}
        self._source = source = Source(record, [self._at_hand.__getitem__], dtype)
        self._has_adapter = "adapter" in source.facts
        is_base = merge or not self._has_adapter
        self._names = names = source.merge() if self._has_adapter and merge else source.state_dict_names()
        self._model = source.skeleton() if source.is_stock and is_base else None
        self._copies: set[str] = set()
        """The names that published files leave out, as loading ties them."""
        if self._model is not None:
            source.keep_in_fp32(names[key] for key in kept_in_fp32(self._model, source.main_dtype()) if key in names)
            self._copies = tie_as_trained(self._model, {key: source.identity(name) for key, name in names.items()})
        self._groups = self._grouped()

    def send(self, sampler: Sampler | None, gather: Gather, mesh: Mesh) -> None:
        """Whatever a sampler does, its rank takes all that is sent to it, so that no other is left waiting."""
        with together(mesh, _ACTION):
            consume = None if sampler is None else self._consumer(sampler)
        has_one = torch.zeros(mesh.plan.world, device=mesh.device)
        has_one[mesh.rank : mesh.rank + 1] += consume is not None
        # On the device, as NCCL wants all ranks in a collective before some of them exchange in batches.
        receivers = [rank for rank, flag in enumerate(mesh.sum(has_one).tolist()) if flag]
        if not receivers:
            raise DsccError("no rank has given stream_weights a sampler", "pass a model or a function on at least one")
        arrivals, failure = self._arrivals(gather, receivers), None
        try:
            if consume:
                consume(arrivals)
        except Exception as error:
            failure = error
        left = [key for keys in arrivals for key in keys]
        with together(mesh, _ACTION):
            if failure:
                raise failure
            if consume and left:
                raise DsccError(f"the sampler returned before it took {listed(left)}", "have it read all weights")

    def _grouped(self) -> list[list[str]]:
        """The keys that travel together: those of one value, of one layer with an adapter, or of one conversion."""
        alike = defaultdict[tuple[str, ...], list[str]](list)
        for key in sorted(self._names, key=self._copies.__contains__):
            alike[tuple(self._source.needs(self._names[key]))].append(key)
        sets = {keys[0]: keys for keys in alike.values()}
        groups = ([key] for key in sets) if self._model is None else conversion_groups(self._model, sets)
        return [[key for first in group for key in sets[first]] for group in groups]

    def _arrivals(self, gather: Gather, receivers: list[int]) -> Iterator[list[str]]:
        """Each group of keys, once what it is made of is at hand."""
        for keys in self._groups:
            for stored in dict.fromkeys(name for key in keys for name in self._source.needs(self._names[key])):
                if (value := gather(stored, receivers)) is not None:
                    self._at_hand[stored] = value
            yield keys
            self._at_hand.clear()

    def _consumer(self, sampler: Sampler) -> Callable[[Iterable[list[str]]], Any]:
        load = getattr(sampler, "load_weights", sampler)
        if isinstance(load, nn.Module):
            targets = load.state_dict(keep_vars=True)
            self._require_fit(type(load).__name__, targets)
            return lambda arrivals: self._copy_into(targets, arrivals)
        if not callable(load):
            raise DsccError(
                f"a sampler is a module, or a function of the weights, and not a {type(sampler).__name__}",
                "pass None on the ranks that have none",
            )
        return lambda arrivals: load(self._published(arrivals))

    def _published(self, arrivals: Iterable[list[str]]) -> Tensors:
        for keys in arrivals:
            tensors = {key: self._read(key) for key in keys if key not in self._copies}
            yield from tensors.items() if self._model is None else converted(self._model, tensors)

    @torch.no_grad()
    def _copy_into(self, targets: Mapping[str, Tensor], arrivals: Iterable[list[str]]) -> None:
        for key in (key for keys in arrivals for key in keys):
            value = self._read(key)
            if value.shape != targets[key].shape:
                raise DsccError(f"{key} has shape {tuple(value.shape)}, and {tuple(targets[key].shape)} in the sampler")
            targets[key].copy_(value)

    def _read(self, key: str) -> Tensor:
        return self._source.read(self._names[key])

    def _require_fit(self, kind: str, targets: Mapping[str, Tensor]) -> None:
        facts = self._source.facts
        if targets.keys() != self._names.keys():
            lacking, extra = self._names.keys() - targets.keys(), targets.keys() - self._names.keys()
            raise DsccError(
                f"the sampler, a {kind}, does not have the weights of {facts['name']}",
                f"it has no place for {listed(lacking)}" if lacking else None,
                f"it would get no {listed(extra)}" if extra else None,
                f"name the part that it is, as in module={next(iter(facts['parts']))!r}" if "parts" in facts else None,
                "a base model takes merge=True, and one with the adapter merge=False" if self._has_adapter else None,
            )
        if empty := [key for key, x in targets.items() if x.is_meta]:
            raise DsccError(f"the sampler has no memory for {listed(empty)}", "put all of it on a device")
        for _, tied in groupby(sorted(targets, key=lambda key: id(targets[key])), lambda key: id(targets[key])):
            first, *others = tied
            for other in others:
                if self._source.identity(self._names[first]) != self._source.identity(self._names[other]):
                    raise DsccError(
                        f"the sampler ties {first} to {other}, which have different values",
                        "build it with tie_word_embeddings=False",
                    )
