"""Which of the rewrites that save work on tokens apply to a program, and what kept the others from it."""

from collections.abc import Iterator

from dscc.compiler.ir.graph import LABELLED, TOKENS, Trace, shape, symbols
from dscc.runtime.engine.program import Program
from dscc.runtime.spec.tuning import TOKEN_REWRITES, Rewrite

_EFFECTS = {
    Rewrite.LABELS: "the head and the loss run on the labelled places",
    Rewrite.PADDING: "token-wise ops run on the live tokens",
    Rewrite.PREFIXES: "rows that begin alike compute that beginning once",
    Rewrite.BALANCE: "a step's rows are regrouped by their cost",
}


def token_rewrites(trace: Trace, program: Program) -> Iterator[dict[str, str | None]]:
    code, tuning = program.manifest.training[0], program.manifest.recipe.tuning
    has_lists = "Liveness" in program.names(code)  # A stored program may be older than the rewrites.
    sizes = {size for node in trace.graph.nodes for size in symbols(shape(node))} if has_lists else set()
    runs = {
        Rewrite.LABELS: LABELLED in sizes,
        Rewrite.PADDING: TOKENS in sizes,
        Rewrite.PREFIXES: TOKENS in sizes and Rewrite.PREFIXES not in code.obstacles,
        Rewrite.BALANCE: has_lists and Rewrite.BALANCE not in code.obstacles,
    }
    for rewrite in TOKEN_REWRITES:
        obstacle = code.obstacles.get(rewrite)
        if not tuning.enabled(rewrite):
            applies, why = "no", "it is disabled"
        elif runs[rewrite]:
            applies, why = "in part" if obstacle else "yes", obstacle or _EFFECTS[rewrite]
        else:
            obstacle = obstacle or code.obstacles.get(Rewrite.PADDING)  # The others need its list.
            applies, why = "no", obstacle or "the program has no op that it could shorten"
        yield {"name": rewrite.value, "applies": applies, "obstacle": obstacle, "why": why}
