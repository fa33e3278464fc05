"""A function that loops over the length runs its own code, and is split along the dims that it keeps apart."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn

import dscc
from dscc import DsccError
from tests.models.tiny import LM, MLP
from tests.support.harness import VOCAB, assert_computes_alike, assert_trains_alike, compiled, token_batches

CALLS = 0


def scan(x, decay, *, last=False):
    state, states = torch.zeros_like(x[:, 0]), []
    for place in range(x.size(1)):
        state = decay.sigmoid() * state + x[:, place]
        states.append(state)
    return (torch.stack(states, 1), state) if last else (torch.stack(states, 1), None)


def written(x, decay):
    result, state = torch.zeros_like(x), 0
    for place in range(x.size(1)):
        result[:, place] = state = decay.sigmoid() * state + x[:, place]
    return result


def normalised(x, decay):
    return torch.stack([(x[:, place] * decay).softmax(-1) for place in range(x.size(1))], 1)


def scaled_by_width(x, decay):
    return torch.stack([x[:, place] * decay / x.size(2) for place in range(x.size(1))], 1)


def rolled(x, decay):
    return torch.stack([x[:, place].roll(1, -1) * decay for place in range(x.size(1))], 1)


def fixed_width(x, decay):
    return torch.stack([x[:, place].reshape(-1, 24) * decay for place in range(x.size(1))], 1)


def mixes_late(x, decay):
    states = []
    for place in range(x.size(1)):
        states.append(x[:, place].softmax(-1) if place > 10 else x[:, place] * decay)
    return torch.stack(states, 1)


def mixed_from(count, state):
    return state.softmax(-1) if count > 10 else state


def mixes_in_a_helper(x, decay):
    return torch.stack([mixed_from(place, x[:, place] * decay) for place in range(x.size(1))], 1)


def mixes_long_rows(x, decay):
    if x.size(1) > 10:
        x = x.softmax(-1)
    return torch.stack([x[:, place] * decay for place in range(x.size(1))], 1)


def counts(x, decay):
    global CALLS
    CALLS += 1
    return torch.stack([x[:, place] * decay for place in range(x.size(1))], 1)


def first_result(x, decay):
    return scan(x, decay, last=True)[0]


def both_results(x, decay):
    states, last = scan(x, decay, last=True)
    return states + last[:, None]


def optional_result(x, decay):
    return scan(x, decay)[0]


class Mixer(MLP):
    def __init__(self, name):
        super().__init__()
        self.name, self.decay = name, nn.Parameter(torch.ones(24))

    def forward(self, x):
        return self.down((getattr(self, self.name, None) or globals()[self.name])(self.up(x), self.decay))

    def method(self, x, decay):
        return torch.stack([x[:, place] * decay for place in range(x.size(1))], 1)

    def needs_its_module(self, x, decay):
        return torch.stack([x[:, place] * self.decay for place in range(x.size(1))], 1)


def mixers(*names):
    return LM(1, **{name: partial(Mixer, name) for name in names})


def split(program):
    return {layout.name for layout in program.manifest.parameters if layout.assignment}


APART = "first_result", "optional_result", "written", "method"
MIXING = "normalised", "scaled_by_width", "rolled", "fixed_width", "both_results"


def test_a_loop_is_split_only_where_it_keeps_channels_apart():
    program = assert_trains_alike(partial(mixers, *APART, *MIXING), "tp2")
    assert {name.split(".")[2] for name in split(program) if name.endswith("decay")} == set(APART)
    assert "call_original" not in program.source


@pytest.mark.parametrize("name", ["mixes_late", "mixes_in_a_helper", "needs_its_module"])
def test_a_loop_that_a_few_turns_do_not_show_stays_whole(name):
    program = compiled(partial(mixers, name), "tp2")
    assert "call_original" in program.source and "Looping" not in program.source


def test_a_loop_that_changes_a_global_is_refused():
    with pytest.raises(DsccError, match="changes CALLS"):
        compiled(partial(mixers, "counts"), "tp2")


def test_a_branch_before_the_loop_is_a_condition_of_the_code():
    program = compiled(partial(mixers, "mixes_long_rows"), "tp2")
    assert "Looping" in program.source and "length <= 10" in program.source


def stock(kind, **settings):
    model = getattr(transformers, f"{kind}ForCausalLM")
    return model(model.config_class(vocab_size=VOCAB, hidden_size=16, num_hidden_layers=2, **settings))


def test_mamba_is_split_and_its_scan_has_a_name_that_a_saved_program_can_find():
    program = compiled(partial(stock, "Mamba", state_size=4), "tp2")
    assert {f"backbone.layers.1.mixer.{name}" for name in ("A_log", "in_proj.weight", "conv1d.weight")} <= split(
        program
    )
    (name,) = program.model.originals
    assert name == "transformers.models.mamba.modeling_mamba:mamba_selective_scan"


def test_weights_that_evaluation_scales_and_training_scales_back():
    program = assert_computes_alike(partial(stock, "Rwkv", rescale_every=1), token_batches(3, (9, 5)))
    assert "* 0.5" in program.sources["model_eval.py"] and "* 0.5" not in program.source


class Rescaled(LM):
    def __init__(self, back=None, once=True):
        super().__init__(1)
        self.back, self.once, self.is_scaled = back, once, False

    def body(self, x):
        if not self.training and not (self.once and self.is_scaled):
            self.head.weight.data.div_(2)
        if self.training and self.is_scaled and self.back:
            self.head.weight.data.mul_(self.back)
        self.is_scaled = not self.training
        return super().body(x)


def test_weights_may_be_scaled_through_their_data():
    assert_computes_alike(partial(Rescaled, 2))


@pytest.mark.parametrize("options", [{}, {"back": 4}, {"back": 2, "once": False}])
def test_a_scale_that_does_not_come_back_is_refused(options):
    with pytest.raises(dscc.DsccError, match="a later run would see"):
        compiled(Rescaled(**options), "tp1")
