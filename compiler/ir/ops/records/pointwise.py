"""Ops that work element by element. Most of torch's are tagged as such, and need a record only to be well written."""

from dscc.compiler.ir.graph import aten
from dscc.compiler.ir.ops.record import OpInfo
from dscc.compiler.ir.ops.spelling import Function, Method, Operator

RECORDS = [
    # Arithmetic and logic
    OpInfo(aten.add, saves_activations=False, spelling=Operator("+"), result_name="x"),
    OpInfo(aten.sub, saves_activations=False, spelling=Operator("-"), result_name="x"),
    OpInfo(aten.mul, spelling=Operator("*"), result_name="x"),
    OpInfo(aten.div, spelling=Operator("/"), result_name="x"),
    OpInfo(aten.neg, saves_activations=False, spelling=Operator("-")),
    OpInfo(aten.bitwise_not, spelling=Operator("~")),
    OpInfo(aten.__and__, pointwise=True, spelling=Operator("&")),
    OpInfo(aten.__or__, pointwise=True, spelling=Operator("|")),
    OpInfo((aten.__xor__, aten.rsub, aten.square, aten.true_divide, aten.multiply, aten.clip), pointwise=True),
    OpInfo((aten.pow, aten.sqrt, aten.rsqrt, aten.reciprocal, aten.abs, aten.clamp), spelling=Method()),
    OpInfo((aten.exp, aten.log, aten.cos, aten.sin), spelling=Method()),
    # Comparisons and rounding
    OpInfo(aten.eq, spelling=Operator("==")),
    OpInfo(aten.ne, spelling=Operator("!=")),
    OpInfo(aten.lt, spelling=Operator("<")),
    OpInfo(aten.le, spelling=Operator("<=")),
    OpInfo(aten.gt, spelling=Operator(">")),
    OpInfo(aten.ge, spelling=Operator(">=")),
    OpInfo((aten.isnan, aten.isinf, aten.isfinite, aten.isposinf, aten.isneginf), ignores_rounding=True),
    OpInfo((aten.round, aten.floor, aten.ceil, aten.trunc, aten.sign, aten.sgn, aten.heaviside), stepwise=True),
    OpInfo(aten.floor_divide, pointwise=True, stepwise=True),
    # Selection. With the condition alone, `where` is `nonzero`.
    OpInfo(aten.where, pointwise=True, spelling=Function("torch.where")),
    OpInfo(aten.masked_fill, pointwise=True, spelling=Method()),
    # Activations
    OpInfo((aten.tanh, aten.sigmoid), spelling=Method()),
    OpInfo(aten.relu, spelling=Function("torch.relu")),
    OpInfo(aten.silu, pointwise=True, spelling=Function("F.silu")),
    OpInfo(aten.gelu, pointwise=True, spelling=Function("F.gelu")),
    OpInfo((aten.mish, aten.relu6, aten.elu, aten.celu, aten.selu, aten.leaky_relu), pointwise=True),
    OpInfo((aten.hardtanh, aten.hardswish, aten.hardsigmoid, aten.softplus, aten.log_sigmoid), pointwise=True),
    # The same values in another form
    OpInfo(
        aten.to.dtype, pointwise=True, saves_activations=False, spelling=Method(), result_name="x", named_after="self"
    ),
    OpInfo((aten.detach, aten.clone), pointwise=True, spelling=Method()),
    OpInfo(aten.contiguous, pointwise=True),
]
