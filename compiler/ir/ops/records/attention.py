"""Attention, rotary embeddings, and other packages' kernels that mix tokens."""

from dataclasses import replace
from typing import Any

from torch.fx import Node

from dscc.compiler.ir.arguments import arguments_named
from dscc.compiler.ir.graph import SPAN, Opaque, arguments, aten, info, shape
from dscc.compiler.ir.ops.costs import Footprint, Setting, Sizes
from dscc.compiler.ir.ops.labels import GROUPS, Labels, along_last
from dscc.compiler.ir.ops.record import OpInfo
from dscc.compiler.ir.ops.spelling import Function
from dscc.runtime.ops.attention.masked import attend, hides_a_row, is_causal
from dscc.runtime.ops.attention.sdpa import scaled_dot_product_attention, suits_flash
from dscc.runtime.ops.context.attention import attend_shares
from dscc.runtime.ops.device_kernels import CausalConvolution, ChunkScan, GatedDeltaRule, KimiDeltaRule, SelectiveScan
from dscc.runtime.ops.norms_rotary import rotate
from dscc.runtime.ops.tokens.attention import attend_tokens

_ON_LISTS = (attend_tokens, attend_shares)


def _flops(node: Node, sizes: Sizes) -> Any:
    """The scores, and the sum of the values by them."""
    query, key = arguments_named(node, "query", "key")
    keys = sizes.size(SPAN if node.target in _ON_LISTS else shape(key)[-2])
    return 2 * (sizes.elements(query) + sizes.elements(node)) * keys


def _footprint(node: Node, setting: Setting) -> Footprint | None:
    """A fused kernel keeps one fp32 number for each query, and lays its result out with the heads last.

    Meta tensors take the path that makes all scores. A real device does so only by hand, or for dropout on a CPU.
    """
    _query, _key, _value, _mask, dropout, *_ = arguments(node)
    if node.kwargs.get("by_hand") or (dropout and not setting.accelerator):
        return None
    saves = setting.all_operands(node)
    *leading, width = setting.shape(node)
    statistics = 4 * setting.sizes.elements(node) / width if saves else 0
    found = Footprint(saves=saves, saves_result=bool(saves), hidden=statistics)
    if len(leading) != 3:
        return found
    _, heads, length = leading
    if saves and (repeated := _repeated_operands(node, setting)):
        others = tuple(index for index, x in enumerate(node.all_input_nodes) if x not in repeated)
        copies = sum(setting.sizes.bytes(x) * heads / setting.shape(x)[1] for x in repeated)
        found = replace(found, saves=others, hidden=statistics + copies)
    return replace(found, strides=(length * heads * width, width, heads * width, 1))


def _repeated_operands(node: Node, setting: Setting) -> tuple[Node, ...]:
    """The keys and values, if the kernel that they get needs them repeated for each query head."""
    query, key, value, mask, *_ = arguments(node)
    # A mask that may be causal mostly is.
    masked = mask is not None and "causal" not in node.kwargs and node.target not in _ON_LISTS
    flash = suits_flash(info(query).dtype, setting.shape(query)[-1], setting.shape(value)[-1], masked=masked)
    grouped = setting.shape(key)[1] != setting.shape(query)[1]
    return (key, value) if setting.accelerator and grouped and not flash else ()


def _kernel_labels(node: Node) -> Labels:
    """From the `dims` of the kernel's class."""
    assert isinstance(node.target, Opaque)
    inputs, _, output = node.target.function.dims.replace(" ", "").partition("->")
    terms = []
    for letters, x in zip(inputs.split(","), node.args, strict=False):
        if isinstance(x, Node):
            terms.append(tuple(GROUPS if letter == "g" else letter for letter in letters[: len(shape(x))]))
    return Labels(tuple(terms), tuple(output))


ATTENTION = OpInfo(
    (),
    mixes=lambda node, x: range(len(shape(x)) - 2, len(shape(x))),
    attention=True,
    flops=_flops,
    footprint=_footprint,
    result_name="attention",
)

RECORDS = [
    replace(
        ATTENTION,
        targets=aten.scaled_dot_product_attention.default,
        random_if="dropout_p",
        spelling=Function(scaled_dot_product_attention, keywords_from="attn_mask"),
    ),
    replace(ATTENTION, targets=(attend, attend_tokens), random_if="dropout"),
    OpInfo(is_causal, result_name="causal"),
    OpInfo(hides_a_row, result_name="by_hand"),
    OpInfo(rotate, labels=along_last(1), saves_activations=False, recomputable=True, result_name="rotated"),
    OpInfo(
        (CausalConvolution, ChunkScan, GatedDeltaRule, KimiDeltaRule, SelectiveScan),
        labels=_kernel_labels,
        causal=True,
        mixes=lambda node, x: range(1, len(shape(x))),
    ),
]
