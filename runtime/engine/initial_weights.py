"""The weights that a rank starts from."""

import logging

from torch import Tensor

from dscc.runtime.program.compiled import CompiledProgram, Weights
from dscc.runtime.rank.weights import Lazy, checked_weights
from dscc.runtime.spec.init import Init
from dscc.runtime.system.launchers import is_first


def starting_weights(program: CompiledProgram, weights: Weights | None, seed: int, init: Init) -> dict[str, Tensor]:
    """`weights`, or else the model's own, as `checked_weights` gives them."""
    model = program.model
    found = model.weights(seed, init) if weights is None else model.given(program, weights, seed, init)
    tensors = checked_weights(program, found)
    has_effect = init is Init.SERIAL or any(isinstance(x, Lazy) and x.has_own_seed for x in tensors.values())
    if not has_effect and is_first():
        logging.getLogger("dscc.weights").warning(
            "dscc: the %s init has no effect, as no large parameter is left to an initialiser", init
        )
    return tensors
