"""Writes a checkpoint. Each rank writes what it owns, and rank 0 publishes the folder."""

import json
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from dscc.runtime.checkpoint.failures import together
from dscc.runtime.checkpoint.format import folder as folders
from dscc.runtime.checkpoint.format.index import FROZEN, INDEX, MODEL, Contents, Index, Stored, join, weights_of
from dscc.runtime.checkpoint.format.shards import Writer, save_bytes
from dscc.runtime.checkpoint.frozen import frozen_base, new_stem, remove_unused, stored_before
from dscc.runtime.checkpoint.model.description import Description
from dscc.runtime.checkpoint.settings import settings_of
from dscc.runtime.rank.state import Bank, Share, Span
from dscc.runtime.spec.boxes import Box, box_of, inner, positions
from dscc.runtime.spec.errors import DsccError, RunError
from dscc.runtime.spec.layout import Layout
from dscc.runtime.system import drafts
from dscc.runtime.tensors.json_values import encoded
from dscc.runtime.tensors.parts import select

# For a parameter without dims, the shape cannot tell these from the state of its one element.
_SCALARS = ("step", "mu_product", "eta", "mu")


@dataclass(frozen=True)
class Position:
    """Where a run stands."""

    step: int
    seed: int
    progress: dict[str, Any]
    state: Any = None


def save(
    share: Share,
    position: Position,
    describe: Callable[[], Description],
    folder: Path,
    *,
    keep: int | None = None,
    weights_only: bool = False,
) -> Path:
    """Publish `folder/step-N`. If any rank fails, all raise, and the folder's checkpoints are as they were."""
    mesh, step = share.mesh, position.step
    first = mesh.rank == 0
    draft = folders.draft_of(folder, step)
    action = f"save step {step} to {folder}"
    intact = None if weights_only else "the checkpoints that were saved before are intact"
    with together(mesh, action, intact):
        _check_keep(keep)
        position = replace(position, state=_encoded_state(position.state))
        if first:
            folders.begin(folder, step)
            remove_unused(folder)  # What a killed save has left.
    frozen = {} if weights_only else frozen_base(share.manifest)
    try:
        with together(mesh, action, intact):
            if not draft.is_dir():
                raise _not_shared(folder, mesh.rank)
            stem = new_stem(folder) if frozen and first else None
            known = stored_before(folder, frozen.values(), _pieces(share, frozen), mesh) if frozen else None
        stems, are_known = zip(*mesh.share((stem, known is not None)), strict=True)
        with together(mesh, action, intact):
            part = _write(share, draft, frozen, weights_only=weights_only)
            if known and all(are_known):
                part.add(known if first else Contents())
            elif frozen:
                _write_parameters(share, frozen, Writer(folder, f"{stems[0]}-{mesh.rank}", part.files), part)
                drafts.sync(folder / FROZEN)
            _part_file(draft, mesh.rank).write_text(json.dumps(asdict(part)), encoding="utf-8")
        with together(mesh, action, intact):
            if first:
                _write_index(share, position, describe(), draft)
                folders.publish(folder, step)
    finally:
        if first:  # On a full disk, the draft's room is needed.
            drafts.discard(draft)
            with suppress(OSError):
                remove_unused(folder)
    with together(mesh, f"remove the older checkpoints of {folder}", f"step {step} was saved"):
        if first and keep:
            folders.prune(folder, step, keep)
            remove_unused(folder)
    return folder / f"step-{step}"


def rehearse(
    share: Share, state: Any, describe: Callable[[], Description], folder: Path, steps: Container[int]
) -> None:
    """Raise now what a save at one of `steps` is bound to raise. Nothing is written."""
    with together(share.mesh, f"save checkpoints to {folder}", "no step has been taken"):
        _encoded_state(state)
        json.dumps(settings_of(share))
        for layout, _, values in _pieces(share, {layout.name: layout for layout in share.manifest.parameters}):
            _require_finite(share, layout, values)
        if share.mesh.rank == 0:
            json.dumps(describe().facts)
            folders.require_room(folder, steps)


def _check_keep(keep: int | None) -> None:
    if keep is not None and (type(keep) is not int or keep < 1):
        raise DsccError(f"keep must be a whole number from 1, not {keep!r}", "leave it out to keep all checkpoints")


def _encoded_state(state: Any) -> Any:
    try:
        entry = encoded(state, "the state", code=False)
        json.dumps(entry)
    except (TypeError, ValueError, RecursionError) as error:
        raise DsccError(
            f"the state cannot be saved: {error}", "use real numbers, text, tensors and containers of them"
        ) from error
    return entry


def _not_shared(folder: Path, rank: int) -> DsccError:
    return DsccError(f"ranks 0 and {rank} do not see the same {folder}", "save to a folder that all hosts share")


def _part_file(draft: Path, rank: int) -> Path:
    return draft / f"rank-{rank}.json"


def _write(share: Share, draft: Path, frozen: Collection[str], *, weights_only: bool) -> Contents:
    """All but the `frozen` parameters."""
    contents, manifest, mesh = Contents(), share.manifest, share.mesh
    layouts = {layout.name: layout for layout in manifest.parameters if layout.name not in frozen}
    writer = Writer(draft, f"weights-{mesh.rank}", contents.files)
    for layout in manifest.saved_buffers:
        if mesh.replicas_of(layout).rank == 0:
            for box, values in _owned(share, layout, [(share.buffer_box(layout), share.buffers[layout.name])]):
                if layout.name in manifest.training[0].updated and _is_spoilt(values, infinities=True):
                    raise RunError(f"{layout.name} is not finite")
                join(contents.values, layout.name, writer.add(layout.name, layout.shape, box, values))
    _write_parameters(share, layouts, writer, contents)
    if not weights_only:
        writer = Writer(draft, f"optimizer-{mesh.rank}", contents.files)
        for bank, span in _own_spans(share, layouts):
            _write_optimizer(share, layouts[span.name], bank, span, writer, contents)
        writer.flush()
        contents.settings.append(settings_of(share))
    return contents


def _write_parameters(share: Share, layouts: Mapping[str, Layout], writer: Writer, contents: Contents) -> None:
    for layout, box, values in _pieces(share, layouts):
        _require_finite(share, layout, values)
        join(contents.values, layout.name, writer.add(layout.name, layout.shape, box, values))
    writer.flush()


def _pieces(share: Share, layouts: Mapping[str, Layout]) -> Iterator[tuple[Layout, Box, Tensor]]:
    """What this rank answers for of these parameters."""
    for bank, span in _own_spans(share, layouts):
        layout = layouts[span.name]
        for box, values in _owned(share, layout, share.views(layout, span, bank.tensor)):
            yield layout, box, values


def _require_finite(share: Share, layout: Layout, values: Tensor) -> None:
    """A frozen parameter may be a mask of infinities."""
    if _is_spoilt(values, infinities=False) and (values.isnan().any() or any(layout.name in x for x in share.groups)):
        raise RunError(f"{layout.name} is not finite")


def _write_optimizer(share: Share, layout: Layout, bank: Bank, span: Span, writer: Writer, contents: Contents) -> None:
    name = layout.name
    for key, value in share.optimizer.state.get(bank.tensor, {}).items():
        if isinstance(value, Tensor) and value.shape == bank.tensor.shape and (value.ndim or key not in _SCALARS):
            for box, values in _owned(share, layout, share.views(layout, span, value.contiguous())):
                if _is_spoilt(values, infinities=True):
                    raise RunError(f"the optimizer's {key} for {name} is not finite")
                join(contents.moments.setdefault(name, {}), key, writer.add(f"{name}/{key}", layout.shape, box, values))
        else:
            contents.scalars.setdefault(name, {})[key] = encoded(value, f"the optimizer's {key}")


def _is_spoilt(values: Tensor, *, infinities: bool) -> bool:
    """Whether it holds a NaN, or an infinity where none is allowed. The sum is the quick way to clear most."""
    if values.sum().isfinite():
        return False
    return bool(values.isnan().any() if infinities else not values.isfinite().all())


def _own_spans(share: Share, layouts: Mapping[str, Layout]) -> Iterator[tuple[Bank, Span]]:
    """Replicas that hold the same take turns, so that all of them write."""
    turns = {name: number for number, name in enumerate(layouts)}
    for bank in share.banks:
        for span in (span for span in bank.spans if span.name in layouts):
            replicas = share.mesh.replicas_of(layouts[span.name])
            if span.count and (not bank.replicated or turns[span.name] % replicas.size == replicas.rank):
                yield bank, span


def _owned(share: Share, layout: Layout, views: Iterable[tuple[Box, Tensor]]) -> Iterator[tuple[Box, Tensor]]:
    owned = layout.owned(share.mesh.place)
    if owned is None:
        return
    for box, values in views:
        selection = positions(box_of(layout.shape, owned), box)
        if selection is not None:
            yield inner(box, selection), select(values, selection)


def _write_index(share: Share, position: Position, description: Description, draft: Path) -> None:
    contents, manifest = Contents(), share.manifest
    for rank in range(share.mesh.plan.world):
        file = _part_file(draft, rank)
        if not file.exists():
            raise _not_shared(draft.parent, rank)
        contents.add(Contents.of(json.loads(file.read_bytes())))
        file.unlink()
    for layout in (*manifest.parameters, *manifest.saved_buffers):
        contents.values.setdefault(layout.name, Stored(layout.shape, layout.dtype, ()))  # It may have no elements.
    for name, content in description.files.items():
        contents.files[f"{MODEL}/{name}"] = save_bytes(content, draft / MODEL / name)
    plan, weights = str(share.mesh.plan), weights_of(manifest)
    index = Index(
        position.step, position.seed, plan, position.state, position.progress, description.facts, weights, contents
    )
    index.check()
    save_bytes(index.to_json().encode(), draft / INDEX)
