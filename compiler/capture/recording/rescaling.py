"""Weights that a model scales in place for evaluation and scales back for training, as RWKV does to stay within fp16.

The stored weight stays as training has it, and evaluation's graph multiplies it. The rehearsal shows that training
always finds it scaled back, and that evaluation always finds the same.
"""

from fractions import Fraction
from typing import Any

from dscc.compiler.capture.tensors.aliasing import Cell, Owner, Untraceable
from dscc.compiler.ir.canonical import Site
from dscc.compiler.ir.graph import aten

_POWERS = {aten.mul_.Tensor: 1, aten.mul_.Scalar: 1, aten.div_.Tensor: -1, aten.div_.Scalar: -1}


class Rescaling:
    def __init__(self) -> None:
        self.may_begin = False
        """Whether the present run evaluates, and so needs no gradients."""
        self.has_happened = False
        self._factors: dict[Cell, Fraction] = {}

    def takes(self, site: Site, cell: Cell, op: Any, args: Any) -> bool:
        """Whether the write `op(*args)` to `cell`, which autograd does not see, only scales a weight."""
        while cell.parent and (cell.view is None or cell.view.target is aten.detach.default):
            cell = cell.parent
        if op not in _POWERS or cell.owner is not Owner.OUTSIDE or type(args[1]) not in (int, float) or not args[1]:
            return False
        factor = self._factors.get(cell, 1) * Fraction(args[1]) ** _POWERS[op]
        if factor != 1 and not self.may_begin:
            return False
        self.has_happened, self._factors[cell] = True, factor
        cell.node = cell.first if factor == 1 else site.call(aten.mul.Tensor, cell.first, float(factor))
        cell.version += 1
        return True

    def require_undone(self) -> None:
        if any(factor != 1 for factor in self._factors.values()):
            raise Untraceable(
                "forward scales a parameter in place for evaluation, and leaves it so for training",
                "scale the layer's result instead",
            )

    def forget(self) -> None:
        """The weights are as they were stored."""
        for cell in self._factors:
            cell.node, cell.version = cell.first, cell.version + 1
        self._factors.clear()
