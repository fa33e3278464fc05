"""Ops that draw random numbers. Torch's tag says that they do."""

from dscc.compiler.ir.graph import aten, shape
from dscc.compiler.ir.ops.record import OpInfo
from dscc.compiler.ir.ops.spelling import Rearranged

RECORDS = [
    # Outside training, capture leaves dropout out.
    OpInfo(aten.dropout, pointwise=True, spelling=Rearranged("F.dropout", takes=("input", "p"), ignores=("train",))),
    OpInfo((aten.rand, aten.randn, aten.rand_like, aten.randn_like, aten.randint_like), elementwise_draws=True),
    OpInfo((aten.uniform, aten.normal_functional, aten.exponential, aten.poisson), elementwise_draws=True),
    OpInfo((aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input), random_if="dropout"),
    OpInfo(aten.bernoulli, elementwise_draws=True, stepwise=True),
    OpInfo(aten.multinomial, mixes=lambda node, x: [len(shape(x)) - 1], chooses=True),
]
