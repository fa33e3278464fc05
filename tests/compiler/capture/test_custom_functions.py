"""Each way to call an `autograd.Function` or `checkpoint` is caught, whatever the release of torch."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.compiler.capture.test_capture import Reverse, with_function
from tests.support.harness import assert_computes_alike

pytestmark = pytest.mark.quick


class ReverseLargest(torch.autograd.Function):
    """It has a `setup_context`, a default, and a result without a gradient."""

    @staticmethod
    def forward(x, factor=3.0):
        return x.clone(), x.amax(-1, keepdim=True)

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.factor = inputs[1]
        ctx.mark_non_differentiable(outputs[1])

    @staticmethod
    def backward(ctx, grad, _):
        return -ctx.factor * grad, None


class ReverseTwice(Reverse):
    @staticmethod
    def forward(ctx, x, factor):
        return Reverse.forward(ctx, Reverse.apply(x, 5.0), 2 * factor)


class ReturnsItsInput(Reverse):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x


reverse = Reverse.apply


def through_an_alias(x):
    return reverse(x, 3.0)


def with_a_default(x):
    return torch.mul(*ReverseLargest.apply(x)) + torch.mul(*ReverseLargest.apply(x.sin(), 2.0))


def inside_another(x):
    return ReverseTwice.apply(x, 3.0)


def returning_its_input(x):
    return ReturnsItsInput.apply(x, 3.0) + x


def without_gradients(x):
    with torch.no_grad():
        scale = reverse(x, 3.0)
    return scale * reverse(x, 2.0)


def written_to_afterwards(x):
    return reverse(x, 3.0).mul_(x)


@pytest.mark.parametrize(
    "function",
    [
        *(through_an_alias, with_a_default, inside_another),
        *(returning_its_input, without_gradients, written_to_afterwards),
    ],
)
def test_a_function_keeps_its_backward(function):
    source = assert_computes_alike(with_function(function)).source
    assert ".apply(" in source and "call_original" not in source


def passes_its_input_on(x, *, reentrant):
    return torch.mul(*checkpoint(lambda x: (x, x.sin()), x, use_reentrant=reentrant))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_is_recomputed(reentrant):
    source = assert_computes_alike(with_function(partial(passes_its_input_on, reentrant=reentrant))).source
    assert "checkpoint_0" in source and "call_original" not in source
