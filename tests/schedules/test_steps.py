"""How each kind of step is printed, saved and read back."""

from dataclasses import replace

import pytest
from torch import nn

import dscc
from dscc.runtime.spec.manifest.manifest import PlainStep
from dscc.runtime.spec.moe_options import MoeOptions
from dscc.schedules import steps
from dscc.schedules.steps import step_of

SAVED = [
    (steps.ShardCol(), 'shard_col("mlp")', None),
    (steps.ShardRow(), 'shard_row("mlp")', None),
    (steps.ShardVocab(), 'shard_vocab("mlp")', None),
    (steps.CutPipeline(), 'cut_pipeline("mlp")', None),
    (steps.Checkpoint(), 'checkpoint("mlp")', None),
    (steps.Fuse(), 'fuse("mlp")', None),
    (steps.ReplaceAttention(), 'replace_attention("mlp")', None),
    (steps.ReplaceAttention("flex"), 'replace_attention("mlp", impl="flex")', "flex"),
    (
        steps.ReplaceMoe(MoeOptions(experts=4, top_k=1)),
        'replace_moe("mlp", experts=4, top_k=1)',
        {"experts": 4, "top_k": 1},
    ),
]


def own(x):
    return x


UNSAVED = [
    (steps.Checkpoint(pattern=own, pick=1), "checkpoint(sch.find(own)[1])", False),
    (steps.Replace(own, pattern=own), "replace(sch.find(own), own)", True),
    (steps.Replace(nn.Identity(), paths=("mlp",)), 'replace("mlp", Identity())', False),
    (steps.ReplaceAttention(own), "replace_attention(impl=own)", True),
    (
        steps.ReplaceMoe(MoeOptions(experts=4, top_k=1, expert=own)),
        "replace_moe(experts=4, top_k=1, expert=own)",
        False,
    ),
    (steps.AddPass(own), "add_pass(own)", True),
]


@pytest.mark.parametrize(("step", "call", "argument"), SAVED, ids=[call for _, call, _ in SAVED])
def test_a_step_of_text_alone_is_saved_and_read_back(step, call, argument):
    step = replace(step, paths=("mlp",), under="layers.0")
    plain = PlainStep(call.partition("(")[0], ("mlp",), "layers.0", argument)
    assert step.plain() == plain and not step.rewrites_graph
    assert type(step_of(plain)) is type(step)
    assert str(step_of(plain)) == str(step) == f'sch["layers.0"].{call}'


@pytest.mark.parametrize(("step", "call", "rewrites_graph"), UNSAVED, ids=[call for _, call, _ in UNSAVED])
def test_a_step_with_a_python_object_is_printed_and_not_saved(step, call, rewrites_graph):
    assert (str(step), step.plain(), step.rewrites_graph) == (f"sch.{call}", None, rewrites_graph)


def test_every_primitive_is_a_method_and_has_a_case_here():
    kinds = {kind for kind in vars(steps).values() if isinstance(kind, type) and hasattr(kind, "method")}
    assert kinds == {type(step) for step, *_ in SAVED + UNSAVED}
    assert all(callable(getattr(dscc.Schedule, kind.method)) for kind in kinds)


def test_a_saved_step_of_an_unknown_kind_is_refused():
    with pytest.raises(dscc.DsccError, match="a step 'shard_diagonal', which this dscc lacks"):
        step_of(PlainStep("shard_diagonal", ("mlp",), "", None))
