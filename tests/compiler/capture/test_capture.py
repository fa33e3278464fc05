"""Capture repeats what a model does, or refuses it. Every test here runs in one process."""

import random
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import Phi3Config, Phi3ForCausalLM

import dscc
from dscc.compiler.capture.blocks import Blocks
from tests.models.tiny import LM, MLP, VOCAB, WIDTH, Logits, build_model
from tests.support.harness import (
    assert_computes_alike,
    assert_same_tensors,
    compiled,
    lone_loss,
    lone_rank,
    loss_of,
    noisy,
    token_batches,
    tokens,
)


class Between(MLP):
    """An MLP with `function` between its projections."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.down(self.function(self.up(x)))


def with_function(function):
    return partial(LM, mlp=partial(Between, function))


def in_place_chain(x):
    return F.relu(x.mul_(2).add_(1), inplace=True)


def write_to_a_slice(x):
    x[:, 1:, :8] = x[:, :-1, 8:16].tanh()
    return x


def write_through_nested_views(x):
    x.unflatten(-1, (4, 6)).transpose(-1, -2)[..., 0, :] *= 3
    return x


def read_a_view_after_its_base_changed(x):
    half = x[..., :12]
    x += 1
    return torch.cat([half, half.sin()], -1)


def write_to_a_chunk(x):
    result = torch.zeros_like(x)
    result.narrow(-1, 4, 12).copy_(x.chunk(2, -1)[1])
    return result + x


def write_after_a_clone(x):
    before = x.clone()
    x *= 2
    return before.tanh() * x


def write_through_a_no_op_cast(x):
    x.to(torch.float32).contiguous().add_(1)
    return x.tanh()


def write_under_a_mask(x):
    x[x < 0] = 0.25
    return x


def write_at_indices(x):
    x[..., [1, 5]] = x[..., [7, 2]] * 2
    return x


def write_to_a_literal(x):
    scale = torch.tensor([1.0, 2.0])
    scale += 1
    return x * scale.repeat(12)


def scale_without_gradient(x):
    with torch.no_grad():
        scale = x.abs().amax(-1, keepdim=True)
    return x / scale


def gradient_inside_no_grad(x):
    with torch.no_grad():
        fixed = x.cos()
        with torch.enable_grad():
            learned = x.sin()
    return fixed * learned


def straight_through(x):
    return x + (x.sign() - x).detach()


def read_data(x):
    return x * x.data


def scale_by_the_length(x):
    return x / x.size(1) ** 0.5 + x.size(1) // 2


def recomputed(x):
    return checkpoint(torch.tanh, x, use_reentrant=False) + checkpoint(torch.sin, x, use_reentrant=True)


def in_double_precision(x):
    return x.double().cumsum(1).to(x)


def rotate_as_complex(x):
    angles = torch.arange(x.size(1), device=x.device)[:, None] * torch.linspace(0, 1, 12, device=x.device)
    turned = torch.view_as_complex(x.unflatten(-1, (12, 2))) * torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(turned).flatten(2)


def keep_the_largest(x):
    values, places = x.topk(5)
    return torch.zeros_like(x).scatter(-1, places, values)


def special_numbers(x):
    return x.clamp(-torch.inf, 0.5).masked_fill(x < -1, torch.nan).nan_to_num(-0.0) * (-2.0) ** 2 - (-x) ** 2


class Reverse(torch.autograd.Function):
    """Its backward is not that of its forward."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -ctx.factor * grad, None


def custom_backward(x):
    return Reverse.apply(x, 3.0)


@pytest.mark.parametrize(
    "function",
    [
        *(in_place_chain, write_to_a_slice, write_through_nested_views, read_a_view_after_its_base_changed),
        *(write_to_a_chunk, write_after_a_clone, write_through_a_no_op_cast, write_under_a_mask, write_at_indices),
        *(write_to_a_literal, scale_without_gradient, gradient_inside_no_grad, straight_through, read_data),
        *(scale_by_the_length, recomputed, in_double_precision, rotate_as_complex, keep_the_largest),
        *(special_numbers, custom_backward),
    ],
)
def test_a_function_is_repeated(function):
    assert_computes_alike(with_function(function))


def branch_on_one_row(x):
    return x.sin() if x.size(0) == 1 else x.cos()


def branch_on_the_length(x):
    return x.sin() if x.size(1) > 10 else x.cos()


def loop_over_the_length(x):
    states = [x[:, 0]]
    for step in x.unbind(1)[1:]:
        states.append(states[-1].tanh() + step)
    return torch.stack(states, 1)


def average_the_last_four(x):
    return x + x[:, -4:].mean(1, keepdim=True)


def squeeze_everything(x):
    return x + x.sum(-1, keepdim=True).squeeze().ndim


@pytest.mark.parametrize(
    "function",
    [branch_on_one_row, branch_on_the_length, loop_over_the_length, average_the_last_four, squeeze_everything],
)
def test_a_branch_on_a_shape_is_not_forgotten(function):
    assert_computes_alike(with_function(function), [tokens(3, 6), tokens(1, 6), tokens(3, 12), tokens(2, 2)])


def test_one_graph_serves_all_batch_sizes_and_lengths():
    program = compiled(build_model, "tp1")
    assert {program.find(tokens(*size), training=True).file for size in [(2, 2), (9, 9), (5, 700)]} == {"model.py"}


def test_labels_that_are_the_inputs_stay_two_values():
    ids = tokens(3)["input_ids"]
    assert_computes_alike(LM, [{"input_ids": ids, "labels": ids}, tokens(3, seed=1)])


def test_sizes_that_are_equal_in_the_example_may_differ_later():
    assert_computes_alike(build_model, [tokens(WIDTH, WIDTH), tokens(3, 7)])


class Numbered(MLP):
    def __init__(self, setting):
        super().__init__()
        self.setting = setting


class ReadsANumber(Numbered):
    def forward(self, x):
        return super().forward(x) * (self.setting + 1)


class ReadsAFlag(Numbered):
    def __init__(self, setting):
        super().__init__({"flip": [setting == 1]})

    def forward(self, x):
        return super().forward(x.flip(-1) if self.setting["flip"][0] else x)


class ReadsAClosure(Numbered):
    def __init__(self, setting):
        super().__init__(lambda x: x + setting)

    def forward(self, x):
        return super().forward(self.setting(x))


class ReadsATensorAttribute(ReadsANumber):
    def __init__(self, setting):
        super().__init__(torch.full((WIDTH,), float(setting)))


class ReadsItsDict(Numbered):
    def forward(self, x):
        return super().forward(x) * (vars(self)["setting"] + 1)


class HasAHook(MLP):
    def __init__(self, setting):
        super().__init__()
        self.up.register_forward_hook(lambda module, args, result: result * (setting + 1))


class IsPartlyFrozen(MLP):
    def __init__(self, setting):
        super().__init__()
        self.up.requires_grad_(setting == 1)


class Stack(LM):
    def __init__(self, block, depth=3):
        super().__init__()
        self.layers = nn.ModuleList(block(index) for index in range(depth))

    def body(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


@pytest.mark.parametrize(
    "block", [ReadsANumber, ReadsAFlag, ReadsAClosure, ReadsATensorAttribute, ReadsItsDict, HasAHook, IsPartlyFrozen]
)
def test_blocks_that_differ_are_told_apart(block):
    assert_computes_alike(partial(Stack, block))


def test_blocks_that_differ_in_an_unread_value_are_traced_and_written_once():
    with patch.object(Blocks, "_repeat", autospec=True, side_effect=Blocks._repeat) as repeat:
        program = compiled(partial(Stack, Numbered, depth=12), "tp1")
    assert repeat.call_count == 2 * 11  # For training, and for evaluation.
    assert program.source.count("class Numbered") == 1


class ReadsItsParent(MLP):
    def __init__(self, index, settings):
        super().__init__()
        self.settings = settings

    def forward(self, x):
        return super().forward(x) * self.settings["scale"]


class ChangesSettingsBetweenBlocks(Stack):
    def __init__(self):
        settings = {"scale": 1}
        super().__init__(partial(ReadsItsParent, settings=settings))
        self.settings = settings

    def body(self, x):
        for index, layer in enumerate(self.layers):
            self.settings["scale"] = index + 1
            x = x + layer(x)
        return x


class LeavesAValue(MLP):
    def __init__(self, index):
        super().__init__()

    def forward(self, x):
        self.penalty = self.up.weight.square().mean()
        return super().forward(x)


class CollectsValues(Stack):
    def __init__(self):
        super().__init__(LeavesAValue)

    def loss(self, logits, labels):
        return super().loss(logits, labels) + sum(layer.penalty for layer in self.layers)


class RunsOneLayerThrice(LM):
    def __init__(self):
        super().__init__(depth=1)
        self.layers.extend([self.layers[0]] * 2)


class HasUnusedParts(LM):
    def __init__(self):
        super().__init__()
        self.never_called, self.ignored = MLP(), MLP()

    def body(self, x):
        self.ignored(x)
        return super().body(x)


class HasParametrizedWeights(LM):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.weight_norm(self.layers[0].mlp.up)
        self.scales = nn.ParameterList([torch.ones(WIDTH), torch.ones(())])

    def body(self, x):
        return super().body(x * self.scales[0]) * self.scales[1]


@pytest.mark.parametrize(
    "model", [ChangesSettingsBetweenBlocks, CollectsValues, RunsOneLayerThrice, HasUnusedParts, HasParametrizedWeights]
)
def test_a_structure_is_repeated(model):
    assert_computes_alike(model)


ODD_NAMES = ["tp", "class", "None", "it's", 'say "hi"', "two\nlines", "back\\slash", "a b", "a_b", "7", "attach", "é"]


def test_modules_may_have_any_name():
    assert_computes_alike(partial(LM, **dict.fromkeys([*ODD_NAMES, "_tensors", "__private", "ﬁ", "fi"], MLP)))


class HasOddTensors(LM):
    def __init__(self):
        super().__init__()
        for index, name in enumerate(ODD_NAMES):
            self.register_parameter(name, nn.Parameter(torch.zeros(WIDTH)))
            self.norm.register_buffer(name, torch.full((WIDTH,), 1 + index / 100))

    def body(self, x):
        for name in ODD_NAMES:
            x = x * getattr(self.norm, name) + getattr(self, name)
        return super().body(x)


def test_tensors_may_have_any_name():
    assert_computes_alike(HasOddTensors)


def test_a_batch_may_have_any_keys():
    keys = ["class", "two\nlines", "it's", "torch", "self", "rows"]
    batches = [batch | {key: torch.rand(3) for key in keys} for batch in token_batches(rows=3)]

    def loss(logits, batch):
        return (logits.square().mean((1, 2)) * sum(index * batch[key] for index, key in enumerate(keys))).mean()

    assert_computes_alike(Logits, batches, loss=loss)


class UsesTheEmittersNames(MLP):
    def forward(self, x):
        tp = self.up(x)
        F = tp.tanh()
        torch = F * tp
        rows = torch + F
        batch = rows * torch
        length = self.down(batch + rows)
        return length * length / x.size(1)


def test_variables_and_classes_may_have_the_emitters_names():
    parts = {name.lower(): type(name, (UsesTheEmittersNames,), {}) for name in ("Block", "Stage0", "Prelude", "F")}
    assert_computes_alike(partial(LM, **parts))


class FunctionalDropout(MLP):
    def forward(self, x):
        x = F.dropout(x, 0.5, self.training)[:, None]
        return super().forward(F.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * self.training)[:, 0])


def test_dropout_is_on_in_training_and_off_in_evaluation():
    build, batch = partial(LM, mlp=FunctionalDropout), tokens()
    model = noisy(build).eval()
    module = lone_rank(compiled(build, "tp1"), model.state_dict())
    assert lone_loss(module, batch) != lone_loss(module, batch)
    torch.testing.assert_close(lone_loss(module, batch, training=False), model(**batch))


def test_a_part_that_is_kept_in_evaluation_mode_stays_there():
    def build():
        model = LM(mlp=FunctionalDropout)
        model.layers.eval()
        return model

    assert_computes_alike(build)


class KeepsAnAverage(MLP):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.calls += 1
        return super().forward(self.norm(x.mT).mT) / self.calls


def test_buffers_carry_state_from_step_to_step():
    assert_computes_alike(partial(LM, mlp=KeepsAnAverage))


class Normed2d(MLP):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm(WIDTH, affine=True, track_running_stats=True)

    def forward(self, x):
        return super().forward(self.norm(x.mT[..., None])[..., 0].mT)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_running_statistics_stay_in_fp32_beside_weights_in_bf16(norm):
    build, batch = partial(LM, mlp=partial(Normed2d, norm)), tokens()
    model = noisy(build)
    module = lone_rank(compiled(build, "tp1", batch, dtype="bf16"), model.state_dict())
    got, want = lone_loss(module, batch), loss_of(model, batch, None)
    for loss in (got, want):
        loss.backward()
    name, original = "layers.0.mlp.norm", model.layers[0].mlp.norm
    assert got.item() == pytest.approx(want.item(), rel=0.02)
    assert_same_tensors({name: module.held[f"{name}.weight"].grad}, {name: original.weight.grad}, "gradient", 0.1)
    torch.testing.assert_close(module.buffer_values[f"{name}.running_var"], original.running_var, rtol=0.01, atol=0)
    evaluated = lone_loss(module, batch, training=False).item()
    assert evaluated == pytest.approx(loss_of(model.eval(), batch, None).item(), rel=0.02)


def test_no_device_is_written_into_the_source():
    assert "cpu" not in compiled(build_model, "tp2pp2").source


def test_the_model_is_left_untouched():
    model = noisy(partial(LM, tied=True, mlp=KeepsAnAverage))
    model.layers[1].eval()

    def state():
        return [(dict(vars(x)), dict(x._parameters), dict(x._buffers)) for x in model.modules()]

    before, values, rng_state = state(), {k: x.clone() for k, x in model.state_dict().items()}, torch.get_rng_state()
    dscc.compile(model, plan="tp2pp2", dtype="bf16")
    assert state() == before
    assert torch.equal(torch.get_rng_state(), rng_state)
    torch.testing.assert_close(dict(model.state_dict()), values, rtol=0, atol=0)


class CachesATable(MLP):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(WIDTH, device=x.device).cos()
        return super().forward(x * self.table)


def test_no_fake_tensor_stays_on_the_model():
    model, twin = (noisy(partial(LM, mlp=CachesATable)) for _ in range(2))
    dscc.compile(model, plan="tp1")
    assert torch.equal(model(**tokens()), twin(**tokens()))


def test_transformers_gradient_checkpointing_and_rotary_tables_are_repeated():
    def build():
        sizes = {"hidden_size": WIDTH, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = Phi3ForCausalLM(Phi3Config(vocab_size=VOCAB, pad_token_id=0, eos_token_id=1, **sizes))
        model.gradient_checkpointing_enable()
        return model

    assert_computes_alike(build)


def branch_on_a_value(x):
    return x if x.sum() > 0 else -x


def turn_into_a_number(x):
    return x / x.max().item()


def draw_from_python(x):
    return x * random.random()


def hook_the_gradient(x):
    x.register_hook(lambda grad: 2 * grad)
    return x


def write_behind_autograd(x):
    x.detach().clamp_(-1, 1)
    return x


def fail(x):
    raise ValueError("the model's own message")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branch_on_a_value, r"(?s)branches on a tensor's value.*test_capture\.py:\d+ +return x if x\.sum"),
        (turn_into_a_number, r"(?s)tensor's value.*test_capture\.py:\d+ +return x / x\.max"),
        (draw_from_python, "Python's or NumPy's random numbers"),
        (hook_the_gradient, r"(?s)hook.*test_capture\.py:\d+"),
        (write_behind_autograd, r"(?s)in place.*test_capture\.py:\d+"),
        (fail, r"(?s)ValueError.*the model's own message.*test_capture\.py:\d+"),
    ],
)
def test_what_a_graph_cannot_repeat_is_refused(function, message):
    with pytest.raises(dscc.DsccError, match=message):
        compiled(Logits, "tp1", loss=lambda logits, batch: function(logits).mean())


class CountsItsSteps(LM):
    steps = 0

    def body(self, x):
        self.steps += 1
        return super().body(x) / self.steps


class CountsItsStepsInAList(LM):
    def __init__(self):
        super().__init__()
        self.seen = []

    def body(self, x):
        self.seen.append(1)
        return super().body(x) / len(self.seen)


class ClampsItsWeights(LM):
    def body(self, x):
        with torch.no_grad():
            self.head.weight.clamp_(-0.1, 0.1)
        return super().body(x)


class HooksItsBackward(LM):
    def __init__(self):
        super().__init__()
        self.norm.register_full_backward_hook(lambda module, inputs, outputs: (2 * inputs[0],))


class CountsItsStepsInADict(LM):
    def __init__(self):
        super().__init__()
        self.state = {"warmed": 0}

    def body(self, x):
        self.state["warmed"] += 1
        return x * min(1, self.state["warmed"] / 10)


class Remembers(LM):
    def __init__(self):
        super().__init__()
        self.memory = None

    def body(self, x):
        mixed = x if self.memory is None else x + self.memory
        self.memory = x.detach().mean((0, 1))
        return mixed


class HooksAParameter(LM):
    def __init__(self):
        super().__init__()
        self.head.weight.register_hook(lambda grad: 2 * grad)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (CountsItsSteps, "steps"),
        (CountsItsStepsInAList, "seen"),
        (CountsItsStepsInADict, "warmed"),
        (Remembers, "memory"),
        (ClampsItsWeights, "in place"),
        (HooksItsBackward, "hook"),
        (HooksAParameter, "hook"),
    ],
)
@pytest.mark.parametrize("built", [True, False], ids=["module", "builder"])
def test_an_effect_that_a_graph_would_drop_is_refused(model, message, built):
    with pytest.raises(dscc.DsccError, match=message):
        compiled(model() if built else model, "tp1")


def test_a_model_without_a_loss_is_refused():
    with pytest.raises(dscc.DsccError, match=r"(?s)Logits returns no scalar loss.*loss\(output, batch\)"):
        compiled(Logits, "tp1", {"input_ids": tokens()["input_ids"]})


def test_a_batch_that_forward_does_not_take_is_refused():
    with pytest.raises(dscc.DsccError, match=r"(?s)the batch has words; forward takes input_ids, labels"):
        compiled(LM, "tp1", {"words": tokens()["input_ids"]})


def test_a_frozen_model_is_refused():
    with pytest.raises(dscc.DsccError, match="no trainable parameter"):
        compiled(LM().requires_grad_(False), "tp1")


def shifted_by_a_write(x):
    earlier = torch.zeros_like(x)
    earlier[:, 1:] = x[:, :-1]
    return earlier


class DetachesWhatItWrote(LM):
    def body(self, x):
        earlier = shifted_by_a_write(x)
        with torch.no_grad():
            doubled = 2 * earlier
        return super().body(x + earlier.detach() + doubled)


class SeesStrides(LM):
    def body(self, x):
        dense = x.transpose(1, 2).contiguous()
        return super().body(dense.as_strided(dense.shape, dense.stride()).transpose(1, 2))


class DividesByARunningMean(LM):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(WIDTH))

    def body(self, x):
        scaled = x / self.level
        self.level = 0.9 * self.level + 0.1 * x.detach().abs().mean((0, 1))
        return super().body(scaled)


class TakesAFlag(MLP):
    def forward(self, x, flag):
        return super().forward(x) if flag else super().forward(x).tanh()


class FlagsItsFirstBlock(LM):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([TakesAFlag(), TakesAFlag()])

    def body(self, x):
        for index, layer in enumerate(self.layers):
            x = layer(x, torch.tensor(index == 0))
        return x


class GivesNumpyALength(LM):
    def body(self, x):
        return super().body(x / np.sqrt(x.size(1)))


@pytest.mark.parametrize(
    "model", [DetachesWhatItWrote, SeesStrides, DividesByARunningMean, FlagsItsFirstBlock, GivesNumpyALength]
)
def test_what_lies_beside_the_values_is_kept(model):
    assert_computes_alike(model)


class HidesWhyItFails(LM):
    def body(self, x):
        if type(x.size(1)) is not int:
            raise ValueError("not a number")
        return super().body(x)


def test_a_size_is_fixed_if_that_gets_past_an_error_whatever_its_text():
    program = assert_computes_alike(HidesWhyItFails)
    assert program.find(tokens(5, 9), training=True) and not program.find(tokens(3, 10), training=True)


def needs_memory(x):
    if type(x) is not torch.Tensor:
        raise TypeError("SymmetricKernel needs memory")
    return x.sin()


def test_a_size_stays_symbolic_if_fixing_it_does_not_help():
    program = assert_computes_alike(with_function(needs_memory))
    assert "runs its own code" in program.notes[0] and program.find(tokens(3, 10), training=True)


class TakesAnyKey(Logits):
    def forward(self, input_ids, **extras):
        return self.scaled(super().forward(input_ids), **extras)

    def scaled(self, logits, temperature=None):
        return logits if temperature is None else logits / temperature[..., None]


def test_keys_reach_a_forward_with_kwargs_if_it_can_take_them():
    def loss(logits, batch):
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())

    model, batch = noisy(TakesAnyKey), tokens(3) | {"temperature": torch.full((3, 9), 2.0)}
    module = lone_rank(compiled(model, "tp1", batch, loss=loss), model.state_dict())
    want = loss(model(batch["input_ids"], temperature=batch["temperature"]), batch)
    torch.testing.assert_close(lone_loss(module, batch), want)
