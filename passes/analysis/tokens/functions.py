"""Whether a custom `autograd.Function` treats each token by itself, found by running it on rows and on a list."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from dscc.compiler.deferred.skeleton import seeded
from dscc.compiler.ir.arguments import producer, result_index
from dscc.compiler.ir.graph import Opaque, info, shape, symbols

_ROWS, _LENGTH, _PICKED = 2, 5, [7, 0, 3]
_ROUNDING = {torch.float16: 1e-3, torch.bfloat16: 1e-2}


class _Operand(NamedTuple):
    """A tensor whose first `leading` dims count the tokens."""

    number: int
    leading: int
    sizes: tuple[int, ...]
    dtype: torch.dtype | None


def treats_tokens_alone(node: Node, leading: Mapping[Node, int]) -> bool:
    """`node` is a result of the call. `leading` has it and each operand with tokens, and how many dims count those."""
    op = producer(node)
    if not isinstance(op.target, Opaque) or not _is_users_function(op.target.function) or symbols(op.args):
        return False

    def described(x: Node) -> _Operand:
        count = leading.get(x, 0)
        return _Operand(op.all_input_nodes.index(x), count, tuple(shape(x)[count:]), info(x).dtype)

    with suppress(Exception):  # The user's own code, which may need a GPU.
        args: Any = map_arg(op.args, described)
        return _tried(op.target.function, args, result_index(node), leading[node])
    return False


def _is_users_function(function: Any) -> bool:
    is_function = isinstance(function, type) and issubclass(function, torch.autograd.Function)
    return is_function and not function.__module__.startswith("dscc.runtime.")


@lru_cache(maxsize=64)
def _tried(function: Any, args: tuple[Any, ...], index: int | None, leading: int) -> bool:
    """Some tokens alone must give the values and the gradients that they do among others that have no gradient."""
    with seeded(0), torch.enable_grad():
        operands = list(dict.fromkeys(x for x in args if isinstance(x, _Operand)))
        values = {x: _made_up(x) for x in operands}

        def run(tokens: list[int], rows: int) -> list[Tensor]:
            given = {x: (values[x][tokens] if x.leading else values[x]).clone() for x in operands}
            learning = [x for x in operands if given[x].is_floating_point()]
            for x in learning:
                given[x].requires_grad_()
            laid_out = {x: given[x].view(rows, -1, *x.sizes) if x.leading == 2 else given[x] for x in operands}
            results = function.apply(*(laid_out[x].clone() if isinstance(x, _Operand) else x for x in args))
            result = (results if index is None else results[index]).flatten(0, leading - 1)
            picked = result[[tokens.index(token) for token in _PICKED]]
            factors = torch.linspace(1, 2, picked.numel()).view(picked.shape).to(picked.dtype)
            gradients = torch.autograd.grad(picked, [given[x] for x in learning], factors, materialize_grads=True)
            spread = (
                torch.zeros_like(values[x]).index_copy(0, torch.tensor(tokens), gradient) if x.leading else gradient
                for x, gradient in zip(learning, gradients, strict=True)
            )
            return [picked.detach(), *spread]

        pairs = zip(run([*range(_ROWS * _LENGTH)], _ROWS), run(_PICKED, 1), strict=True)
        return all(torch.allclose(a, b, rtol=_ROUNDING.get(a.dtype, 1e-6), atol=1e-8) for a, b in pairs)


def _made_up(x: _Operand) -> Tensor:
    """Each token is larger than the one before, so that a statistic over all of them depends on which there are."""
    if not x.leading:
        return torch.rand(x.sizes).to(x.dtype)
    scales = torch.linspace(0.2, 1.9, _ROWS * _LENGTH).view(-1, *[1] * len(x.sizes))
    return (torch.rand(len(scales), *x.sizes) * scales).to(x.dtype)
