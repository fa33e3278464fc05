"""A node's arguments by name."""

import pytest
import torch
from torch.fx import Graph

from dscc.compiler.ir.arguments import argument, parameters, set_argument
from dscc.compiler.ir.graph import Opaque, aten
from dscc.runtime.ops.looping import Looping
from dscc.runtime.ops.parallel.tensor import TensorGroup

pytestmark = pytest.mark.quick


class WithContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        return x * factor


class WithSetup(torch.autograd.Function):
    @staticmethod
    def forward(x, factor):
        return x * factor

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


@pytest.mark.parametrize(
    ("target", "args", "kwargs", "expected"),
    [
        (aten.slice.Tensor, ("x", 1, 2, 5, 1), {}, {"self": "x", "dim": 1, "end": 5}),
        (aten.add.Tensor, ("x", "y"), {}, {"other": "y", "alpha": 1}),
        (aten.add.Tensor, ("x", "y"), {"alpha": 3}, {"alpha": 3}),
        (TensorGroup.split, ("group", "x", 1), {"length": 8}, {"dim": 1, "length": 8, "blocks": 1}),
        (Opaque(Looping), ("function", (), {}, 2), {}, {"result": 2}),
        (Opaque(WithContext), ("x", 2), {}, {"x": "x", "factor": 2}),
        (Opaque(WithSetup), ("x", 2), {}, {"x": "x", "factor": 2}),
    ],
)
def test_an_argument_is_found_by_position_keyword_or_default(target, args, kwargs, expected):
    node = Graph().call_function(target, args, kwargs)
    assert {name: argument(node, name) for name in expected} == expected


def test_an_argument_is_set_where_it_was_passed():
    node = Graph().call_function(aten.add.Tensor, ("x", "y"))
    set_argument(node, "other", "z")
    set_argument(node, "alpha", 2)
    assert (node.args, node.kwargs) == (("x", "z"), {"alpha": 2})


def test_an_unknown_name_is_an_error():
    with pytest.raises(KeyError, match="axis"):
        argument(Graph().call_function(aten.select.int, ("x", 0, 1)), "axis")
    assert parameters(Graph().placeholder("x").target) == {}
