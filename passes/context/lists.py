"""Under cp, and for tiles, a token rewrite that is off still leaves its list, with every place on it."""

from dscc.compiler.ir.graph import Trace
from dscc.passes.tokens.labels import skip_unlabelled
from dscc.passes.tokens.lists import Lists
from dscc.passes.tokens.padding import list_live_tokens
from dscc.runtime.spec.tuning import Rewrite, Tuning


def list_every_place(trace: Trace, lists: Lists, tuning: Tuning) -> None:
    if not tuning.enabled(Rewrite.LABELS):
        lists.keeps_unlabelled = lists.keeps_padding = True
        skip_unlabelled(trace, lists)
    if not tuning.enabled(Rewrite.PADDING):
        lists.keeps_padding = True
        list_live_tokens(trace, lists)
