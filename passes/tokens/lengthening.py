"""Whether a row may be padded to a greater length, so that it can join a micro-batch of longer ones."""

from torch.fx import Node

from dscc.compiler.ir.arguments import argument, arguments_named, first_operand
from dscc.compiler.ir.graph import Trace, arguments, aten, shape, symbols
from dscc.passes.analysis.tokens.forms import Forms, Grid
from dscc.passes.analysis.tokens.masks import Structure
from dscc.passes.tokens.lists import Lists
from dscc.runtime.ops.tokens.moves import to_tokens


def fillers_of(trace: Trace, lists: Lists) -> dict[str, int] | None:
    """What to pad each entry with that has a value for each place. None unless that is shown to change nothing.

    The new places must be dead, and no value at the old ones may depend on the length.
    """
    found = lists.liveness
    forms, length = found.forms, found.forms.places.length
    if len(found.losses) != 1 or len(found.labelled) > 1 or found.wanted or lists.keeps_padding or not length.is_Symbol:
        return None
    (loss,) = found.losses
    ignored, shifting = argument(loss, "ignore_index"), set[Node]()
    labels = _labels_behind(argument(loss, "target"), ignored, forms, shifting)
    if labels is None or not shifting.issuperset(labels.users) or not all(map(_hides_new_places, lists.reaches)):
        return None
    for node in trace.graph.nodes:
        knows_length = length in symbols([node.args, node.kwargs, shape(node), *map(shape, node.all_input_nodes)])
        if knows_length and node not in shifting and not _ignores_length(node, forms):
            return None
    entries = (x for x in trace.graph.find_nodes(op="placeholder") if length in shape(x))
    return {str(x.target): ignored if x is labels else 0 for x in entries}


def _labels_behind(node: Node, ignored: int, forms: Forms, shifting: set[Node]) -> Node | None:
    """The entry of the batch that `node` is, or is with its places moved to the left. `shifting` gets the ops."""
    length = forms.places.length
    while node.target in (aten.reshape.default, to_tokens):
        shifting.add(node)
        node = first_operand(node)
    if node.target is aten.slice.Tensor:
        padded, *bounds = arguments(node)
        by = bounds[1]
        is_padded = padded.target is aten.pad.default and padded.args[1:] == ([0, by], "constant", ignored)
        is_shift, ops = is_padded and bounds == [1, by, length + by, 1], [node, padded]
    elif node.target is aten.slice_scatter.default:
        base, part, *bounds = arguments(node)
        by = length - bounds[2]
        is_blank = base.target is aten.full.default and argument(base, "fill_value") == ignored
        is_end = part.target is aten.slice.Tensor and list(part.args[1:]) == [1, by, length, 1]
        is_shift, ops = is_blank and is_end and bounds == [1, 0, length - by, 1], [node, base, part]
    else:
        return node if node.op == "placeholder" else None
    shifting.update(ops)
    return first_operand(ops[-1]) if is_shift and first_operand(ops[-1]).op == "placeholder" else None


def _hides_new_places(structure: Structure) -> bool:
    """They come last, and have a mask of zero."""
    are_entries = all(keys.shows and keys.is_entry for keys in structure.keys)
    is_plain = are_entries and not structure.documents and not structure.positions
    return is_plain and (structure.ahead == 0 or bool(structure.keys))


def _ignores_length(node: Node, forms: Forms) -> bool:
    """Whether its value at a place is the same however many places follow."""
    if node.op == "placeholder":
        return forms.of(node) == Grid(0, 1)
    if node.target is aten.slice.Tensor and not symbols(shape(first_operand(node))):
        return not symbols(arguments_named(node, "start", "step"))
    if node.target in (aten.arange.default, aten.arange.start):
        return node.target is aten.arange.default or not symbols(argument(node, "start"))
    return node.target is to_tokens or forms.is_token_wise(node)
