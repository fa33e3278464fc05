"""Reads the weights that a user gives a program in the place of its model's own."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from torch import Tensor

from dscc.compiler.loading.source import ModelSource
from dscc.compiler.loading.weights import read_weights, weights_of
from dscc.runtime.program.compiled import Weights
from dscc.runtime.rank.weights import require_place_for
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.init import Init
from dscc.runtime.spec.layout import Layout
from dscc.runtime.spec.manifest.manifest import Manifest


def given_weights(
    manifest: Manifest, weights: Weights, seed: int, init: Init, original: Callable[[], ModelSource] | None
) -> Mapping[str, Tensor]:
    """`weights` by the program's names.

    Those of a LoRA program's base model get new adapters, from the model that `original` opens.
    """
    if not isinstance(weights, Mapping | str | os.PathLike):
        raise DsccError(f"weights is a state dict, a folder or a hub name, not a {type(weights).__name__}")
    state = weights if isinstance(weights, Mapping) else read_weights(weights, seed, init)
    if any(layout.name in state for layout in manifest.parameters):
        require_place_for(state, _names(manifest.parameters), _names(manifest.buffers))
        return state
    adapt = original().adapt if original else None
    return weights_of(partial(adapt, state), seed, init) if adapt else state


def _names(layouts: Iterable[Layout]) -> set[str]:
    return {name for layout in layouts for name in layout.names}
