"""Modules that cannot be traced run their own code."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dscc
from tests.models.tiny import LM, MLP, WIDTH
from tests.support.harness import assert_computes_alike, assert_trains_alike, compiled, tokens


class Branches(MLP):
    def forward(self, x):
        return super().forward(x) if self.up.bias.sum() > 0 else -super().forward(x)


class Recurs(MLP):
    def forward(self, x):
        state, states = torch.zeros_like(x[:, 0]), []
        for position in range(x.size(1)):
            state = super().forward(x[:, position] + state).tanh()
            states.append(state)
        return torch.stack(states, 1)


class HooksItsGradient(MLP):
    def forward(self, x):
        hidden = super().forward(x)
        if hidden.requires_grad:
            hidden.register_hook(lambda grad: 3 * grad)
        return hidden


class RarelyLearns(MLP):
    def forward(self, x):
        return super().forward(x) if (x.abs() > 1).any() else torch.zeros_like(x)


class HasAHook(Branches):
    def __init__(self):
        super().__init__()
        self.register_forward_hook(lambda module, inputs, output: 3 * output)


class Inner(nn.Module):
    def forward(self, x, *, factor):
        return {"wide": torch.cat([x, x * factor * float(x.numel() > 0 and x.isfinite().all())], 1), "nothing": None}


class HasAnOpaquePart(MLP):
    def __init__(self):
        super().__init__()
        self.inner = Inner()

    def forward(self, x):
        return super().forward(self.inner(x, factor=2)["wide"][:, x.size(1) :])


@pytest.mark.parametrize("part", [Branches, Recurs, HooksItsGradient, RarelyLearns, HasAHook, HasAnOpaquePart])
def test_an_untraceable_module_is_one_reported_node(part):
    program = assert_computes_alike(partial(LM, mlp=part))
    assert ".call_original(" in program.source
    assert len(program.manifest.training) == 1
    (note,) = (note for note in program.manifest.notes if "mixes the rows" not in note)
    assert ("Inner" if part is HasAnOpaquePart else part.__name__) in note


def test_the_rest_of_the_model_is_still_split_and_cut():
    program = assert_trains_alike(partial(LM, odd=Recurs, mlp=MLP), "tp2pp2")
    split = {layout.name for layout in program.manifest.parameters if layout.assignment}
    assert "layers.1.mlp.up.weight" in split
    assert "layers.1.odd.up.weight" not in split


class Checkpoints(Branches):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False).tanh()


class CheckpointsReentrantly(Branches):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True).tanh()


@pytest.mark.parametrize(("part", "plan"), [(Checkpoints, "pp2"), (CheckpointsReentrantly, "dp2zero3")])
def test_an_opaque_module_that_checkpoints_is_recomputed_as_a_whole(part, plan):
    program = assert_trains_alike(partial(LM, mlp=part), plan)
    assert ".call_original(" in program.source and ".mlp.recomputed(" in program.source


class CheckpointsItsOps(MLP):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True).tanh()


def test_a_traced_checkpoint_that_is_passed_its_weights_trains_under_zero3():
    assert_trains_alike(partial(LM, mlp=CheckpointsItsOps), "dp2zero3", tuning={"recompute": "full"})


class Stashes(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        self.penalty = (x * self.weight).square().mean() if x.isfinite().all() else 0
        return x


class ReadsTheStash(LM):
    def loss(self, logits, labels):
        return super().loss(logits, labels) + self.layers[0].odd.penalty


def test_a_result_that_would_be_lost_is_refused():
    with pytest.raises(dscc.DsccError, match=r"cannot trace layers.0.odd.*\n  test_opaque.py:\d+"):
        compiled(partial(ReadsTheStash, odd=Stashes), "tp1")


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([MLP(), MLP()])

    def forward(self, x, ids):
        result = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            if (chosen := ids % 2 == index).any():
                result[chosen] = expert(x[chosen])
        return result


class Routes(LM):
    def __init__(self):
        super().__init__(depth=1)
        self.routed = Experts()

    def forward(self, input_ids, labels):
        return self.loss(self.head(self.body(self.routed(self.embed(input_ids), input_ids))), labels)


@pytest.mark.parametrize("plan", ["dp2zero1", "dp2zero2"])
def test_ranks_may_use_different_parameters(plan):
    batch = tokens(4)
    batch["input_ids"] = batch["input_ids"] % 10 * 2 + torch.tensor([[0], [0], [1], [1]])
    assert_trains_alike(Routes, plan, [batch])
