"""Which tensors count as a parameter, whose gradient may be added to in place."""

import torch
from torch import nn

from dscc.runtime.ops.accumulation import Sink, accumulating
from dscc.runtime.rank.own_code.true_gradients import ScaledGradient


def test_only_a_parameter_and_its_transpose_have_its_sink():
    weight, other = nn.Parameter(torch.ones(3, 3)), nn.Parameter(torch.ones(3, 3))
    with accumulating([weight]):
        for view, transposed in ((weight, False), (weight.transpose(0, 1), True)):
            with torch.no_grad():  # As inside a Function's forward.
                sink = Sink.of(view)
            assert sink.parameter is weight and sink.transposed == transposed
        scaled = ScaledGradient.apply(weight, torch.tensor(2.0))
        with torch.no_grad():
            unrecorded = weight.view_as(weight)
        for view in (unrecorded, other, other.T, weight[:2], weight.detach(), scaled, scaled.transpose(0, 1)):
            assert Sink.of(view).parameter is None
    assert Sink.of(weight).parameter is None
    assert vars(weight) == {}
