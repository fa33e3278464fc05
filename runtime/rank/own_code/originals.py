"""A rank's modules that run their own code. All of its variants share each, with the state that it keeps."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dscc.runtime.ops.experts.parallel import OwnDispatch
from dscc.runtime.program.compiled import Model
from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.rank.own_code.original import Original
from dscc.runtime.rank.own_code.saved_state import decoded_state, encoded_state
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.layout import Layout
from dscc.runtime.spec.manifest.manifest import Manifest
from dscc.runtime.spec.topology import Axes


class Originals:
    def __init__(self, manifest: Manifest, mesh: Mesh) -> None:
        self._mesh = mesh
        self._by_path: dict[str, Original] = {}
        self._unbound: dict[str, Any] = {}
        """What a checkpoint has for modules that no code of this rank has called yet."""
        inside = tuple(f"{path}." for stage in manifest.training[0].originals for path in stage)
        is_alone = mesh.size(~Axes.PP) == 1
        self._buffers = [] if is_alone else [x for x in manifest.buffers if x.name.startswith(inside)]
        """Those that the ranks must keep equal."""
        self._settled: dict[str, Tensor] = {}
        """Copies, as a write through `data` and a batch norm's leave no other trace."""

    def of(self, path: str, model: Model) -> Original:
        known = self._by_path.get(path)
        if known is None or isinstance(known.module, OwnDispatch):  # That kind joins its group only once.
            self._by_path[path] = Original(_on_device(model.module(path), self._mesh.device))
            if path in self._unbound:
                self._restart(path, self._unbound.pop(path))
        return self._by_path[path]

    def track(self, placed: Mapping[str, Tensor]) -> None:
        """Before their code first runs. `placed` are the buffers that the rank lends."""
        self.settle((layout, x) for layout, x in self._live(placed) if layout.name not in self._settled)

    def updated_buffers(self, placed: Mapping[str, Tensor]) -> list[tuple[Layout, Tensor]]:
        """Those that have changed on some rank since they were settled. All ranks ask together.

        One whose shape differs between ranks is a cache for their batches, and stays each rank's own.
        """
        if not self._buffers:
            return []
        live = self._live(placed)
        mine = {layout.name: (x.shape, self._has_changed(layout.name, x)) for layout, x in live}
        reports = self._mesh.share(mine)

        def is_updated(name: str) -> bool:
            shapes, changes = zip(*(report[name] for report in reports if name in report), strict=True)
            return any(changes) and len(set(shapes)) == 1

        return [(layout, x) for layout, x in live if is_updated(layout.name)]

    def settle(self, buffers: Iterable[tuple[Layout, Tensor]]) -> None:
        names = {layout.name for layout in self._buffers}
        self._settled |= {layout.name: x.detach().clone() for layout, x in buffers if layout.name in names}

    def saved(self) -> dict[str, Any]:
        """By its path, what each module of any stage has changed, on its first rank. All ranks ask together."""
        mine: dict[str, Any] | DsccError = {}
        if self._mesh.index(~Axes.PP) == 0:
            try:
                mine = {path: encoded_state(path, original.changes()) for path, original in self.stateful().items()}
            except DsccError as refusal:
                mine = refusal
        saved = dict(self._unbound)
        for part in self._mesh.share(mine):
            if isinstance(part, DsccError):
                raise part
            saved |= part
        return {path: entries for path, entries in saved.items() if entries}

    def load(self, saved: Mapping[str, Any]) -> None:
        self._unbound = {path: entries for path, entries in saved.items() if path not in self._by_path}
        for path in self.stateful():
            self._restart(path, saved.get(path, {}))

    def stateful(self) -> dict[str, Original]:
        """What a layer that sends its own rows changes is only how it lies on this plan's ranks."""
        return {path: x for path, x in self._by_path.items() if not isinstance(x.module, OwnDispatch)}

    def _restart(self, path: str, entries: Mapping[str, Any]) -> None:
        original = self._by_path[path]
        original.restart(decoded_state(entries, original.state(), self._mesh.device))

    def _live(self, placed: Mapping[str, Tensor]) -> list[tuple[Layout, Tensor]]:
        if not self._buffers:
            return []
        states = ((path, original.state()) for path, original in self.stateful().items())
        private = {f"{path}.{name}": x for path, state in states for name, x in state.items() if isinstance(x, Tensor)}
        tensors = {**placed, **private}
        return [(layout, tensors[layout.name]) for layout in self._buffers if layout.name in tensors]

    def _has_changed(self, name: str, x: Tensor) -> bool:
        return name not in self._settled or not torch.equal(self._settled[name], x)


def _on_device(module: nn.Module, device: torch.device) -> nn.Module:
    """Its parameters have no values to move: each call lends it the rank's."""
    for part in module.modules():
        for holder in (part._buffers, vars(part)):
            holder.update({name: x.to(device) for name, x in holder.items() if isinstance(x, Tensor) and not x.is_meta})
    return module
