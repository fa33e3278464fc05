"""Pipelines, on real ranks: where they are cut, and what crosses a cut."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.profiler import profile

import dscc
from dscc.runtime.ops.boundary import pack, unpack
from tests.models import routed
from tests.models.tiny import LM, MLP, WIDTH, Attention, Layer, build_model
from tests.support.harness import (
    assert_same_tensors,
    assert_trains_alike,
    compiled,
    dense,
    noisy,
    run_program,
    sgd_config,
    share,
    token_batches,
    tokens,
    train_compiled,
)


def cuts(program):
    return [path for path, _ in program.manifest.recipe.cuts]


def stages(program):
    return {layout.name: layout.stages for layout in program.manifest.parameters}


@pytest.mark.parametrize(
    ("vocab", "plan", "expected"),
    [(23, "pp2", ["layers.3"]), (23, "pp4", ["layers.1", "layers.3", "layers.5"]), (200, "pp2", ["layers.5"])],
)
def test_cuts_balance_the_work_with_the_head_counted(vocab, plan, expected):
    assert cuts(compiled(partial(LM, depth=8, vocab=vocab), plan)) == expected


def test_missing_cuts_are_derived_around_those_given():
    program = compiled(partial(LM, depth=7), "pp3", schedule=lambda sch: sch.cut_pipeline("layers.0"))
    assert cuts(program) == ["layers.0", "layers.3"]


class SubBlocks(nn.Module):
    """Unlike in `Layer`, the two share no norm."""

    def __init__(self, first=Attention, second=MLP):
        super().__init__()
        self.first, self.second, self.drop = first(), second(), nn.Dropout(0.0)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))

    def forward(self, x):
        x = x + self.drop(self.first(self.norms[0](x)))
        return x + self.second(self.norms[1](x))


class NormsAfter(SubBlocks):
    def forward(self, x):
        x = self.norms[0](x + self.first(x))
        return self.norms[1](x + self.second(x))


class SideBySide(SubBlocks):
    def forward(self, x):
        return x + self.first(self.norms[0](x)) + self.second(self.norms[1](x))


class NoStream(SubBlocks):
    def forward(self, x):
        return self.second(self.first(x))


def stack_of(layer, depth=3):
    model = LM(depth=0)
    model.layers.extend(layer() for _ in range(depth))
    return model


@pytest.mark.parametrize(
    ("layer", "depth", "expected"),
    [
        (SubBlocks, 3, "layers.1.first"),
        (NormsAfter, 3, "layers.1.norms.0"),
        (partial(SubBlocks, MLP), 41, "layers.20"),
        (SideBySide, 3, "layers.1"),
        (NoStream, 3, "layers.1"),
        (partial(Layer, attention=Attention, mlp=MLP), 3, "layers.1"),
    ],
    ids=["norms before", "norms after", "small gain", "side by side", "no stream", "shared norm"],
)
def test_a_layer_is_cut_where_the_stream_alone_crosses_and_that_pays(layer, depth, expected):
    program = compiled(partial(stack_of, layer, depth), "pp2")
    assert cuts(program) == [expected]
    assert "pack" not in program.source


@pytest.mark.parametrize("options", [{"recompute": "full"}, {"torch_compile": True}, {"disable": "inner-cuts"}])
def test_layers_stay_whole_with_a_mode_or_on_request(options):
    sch = dscc.create_schedule(partial(stack_of, SubBlocks), example=tokens(2))
    assert cuts(dscc.compile(sch, plan="pp2", **options)) == ["layers.1"]


@pytest.mark.parametrize(
    ("layer", "plan"),
    [(SubBlocks, "tp2pp2sp"), (NormsAfter, "tp2pp2"), (partial(SubBlocks, *[routed.Indexed] * 2), "pp2ep2")],
)
def test_a_layer_that_is_cut_trains_alike(layer, plan):
    program = assert_trains_alike(partial(stack_of, layer), plan)
    assert (stages(program)["layers.1.norms.0.weight"], stages(program)["layers.1.norms.1.weight"]) == ((0,), (1,))


def test_cuts_may_be_anywhere_and_in_any_order():
    def schedule(sch):
        sch.cut_pipeline("layers.1.attention.k", "embed", "layers.0.mlp.up")

    program = assert_trains_alike(build_model, "tp2pp4", schedule=schedule)
    assert cuts(program) == ["embed", "layers.0.mlp.up", "layers.1.attention.k"]


@pytest.mark.parametrize(
    ("plan", "paths", "derive", "message"),
    [
        ("pp3", [], True, r"pp3 has more stages than LM has layers: it has 2 \(layers.0 to layers.1\)"),
        ("pp2", ["embed", "layers.0"], True, r"(?s)pp2 needs 1 cut, and the schedule makes 2.*test_pipeline.py.*pp3"),
        ("pp2", [], False, "pp2 needs 1 cut, and the schedule makes 0"),
        ("pp2", ["head"], True, "cannot cut after head"),
    ],
)
def test_cuts_that_cannot_work_are_refused(plan, paths, derive, message):
    with pytest.raises(dscc.DsccError, match=message):
        compiled(LM, plan, schedule=lambda sch: [sch.cut_pipeline(path) for path in paths], derive=derive)


@pytest.mark.parametrize("plan", ["pp3", "pp2dp2zero1", "tp2pp2"])
def test_tied_weights_stay_one(plan):
    program = assert_trains_alike(partial(LM, depth=3, tied=True), plan)
    assert stages(program)["embed.weight"] == (0, program.plan.pp - 1)


def without_padding(batch):
    length = int((batch["labels"] >= 0).sum(1).max())
    return {key: value[:, :length] for key, value in batch.items()}


@pytest.mark.parametrize("plan", ["tp2pp2", "pp3"])
def test_lengths_change_within_a_step(plan):
    batch, lengths = tokens(8, 16), torch.tensor([8, 3, 16, 2, 5, 5, 1, 1])
    batch["labels"] = batch["input_ids"].roll(1).masked_fill(torch.arange(16) >= lengths[:, None], -100)
    assert_trains_alike(partial(build_model, depth=3), plan, [batch, tokens(8, 11)], trim=without_padding)


class SkipsToTheEnd(LM):
    """Values of several shapes and dtypes go from the first layer to the last, some with no gradient."""

    def __init__(self):
        super().__init__(depth=4)

    def body(self, x):
        first = x = self.layers[0](x)
        signs, order, pooled, fixed = x > 0, x.argsort(-1), x.double().mean(1, keepdim=True), x.detach().cos()
        for layer in self.layers[1:]:
            x = layer(x)
        return x.gather(-1, order) * signs + pooled.float() * fixed + first


def test_several_values_skip_stages():
    assert_trains_alike(SkipsToTheEnd, "pp4")


def bits(x):
    return x.detach().flatten().view(torch.uint8).tolist()


def test_values_and_gradients_keep_their_bits():
    """Random bits include NaNs of every kind, in the values' dtypes and in the one that carries them."""
    shapes = [(3,), (500, 3), (), (0, 2), (7, 100), (5,), (2, 3)]
    dtypes = [torch.bfloat16, torch.float32, torch.float64, torch.float32, torch.float16, torch.uint8, torch.int64]

    def random(shape, dtype):
        return torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8).view(dtype).view(shape)

    values, grads = (list(map(random, shapes, dtypes)) for _ in range(2))
    floats, constants = pack(*(x.requires_grad_(x.is_floating_point()) for x in values), constant=2)
    assert (floats.nbytes, constants.nbytes) == (6 + 6000 + 8 + 1400, 5 + 48)
    arrived = unpack((floats.clone(), constants), shapes, dtypes, constant=2)
    assert [(x.shape, x.dtype, bits(x)) for x in arrived] == [(x.shape, x.dtype, bits(x)) for x in values]
    returned = torch.autograd.grad(arrived[:5], values[:5], grads[:5])
    assert list(map(bits, returned)) == list(map(bits, grads[:5]))


class SendsOfEachKind(LM):
    def body(self, x):
        x = self.layers[0](x)
        signs, order, pooled, compared = x > 0, x.argsort(-1), x.double().mean(1, keepdim=True), x.cos()
        x = self.layers[1].mlp(self.layers[1].norm(x))
        return x.gather(-1, order) * signs + pooled.float() * (x > compared)


def traffic(program):
    """The tensors that this rank sends for a micro-batch, after the one that gives their shapes, and its backwards."""
    engine = dscc.initialize(program, config=sgd_config(2))
    with profile(record_shapes=True) as profiler:
        engine.train_batch(share(engine, dense(tokens(2))))
    sends = [(*x.input_dtypes, *x.input_shapes[0]) for x in profiler.events() if x.name == "gloo:send"]
    return [send for send in sends if send[0] != "int"], sum(x.name == "_JoinBackward" for x in profiler.events())


def test_each_value_crosses_in_its_own_bytes_and_only_gradients_come_back():
    def cut(sch):
        sch.cut_pipeline("layers.1.norm")

    program, hidden, pooled = assert_trains_alike(SendsOfEachKind, "pp2", schedule=cut), 2 * 9 * WIDTH, 2 * WIDTH
    learning, constant = ("float", hidden + 2 * pooled), ("unsigned char", hidden * (1 + 8 + 4))
    assert run_program(traffic, program, SendsOfEachKind) == [([learning, constant], 1), ([learning], 0)]


class AddsUpAPenalty(LM):
    def forward(self, input_ids, labels):
        x, penalty = self.embed(input_ids), 0
        for layer in self.layers:
            x = layer(x)
            penalty = penalty + x.square().mean()
        return self.loss(self.head(x), labels) + 0.1 * penalty


class ExitsEarly(LM):
    def forward(self, input_ids, labels):
        x, losses = self.embed(input_ids), []
        for layer in self.layers:
            x = layer(x)
            losses.append(self.loss(self.head(x), labels))
        return sum(losses)


@pytest.mark.parametrize(("model", "plan"), [(AddsUpAPenalty, "pp3"), (ExitsEarly, "tp2pp2")])
def test_terms_of_the_loss_arise_on_every_stage(model, plan):
    assert_trains_alike(partial(model, depth=3), plan)


class SharesALayer(LM):
    def __init__(self):
        super().__init__(depth=1, attention=partial(Attention, 4, 1), mlp=MLP)
        self.layers.extend([Layer(mlp=MLP), self.layers[0]])


def test_a_layer_that_two_stages_run():
    program = assert_trains_alike(SharesALayer, "tp2pp2")
    assert stages(program)["layers.0.mlp.up.weight"] == (0, 1)


def frozen(*paths, tied=False):
    model = LM(depth=3, tied=tied)
    model.unused = nn.Linear(WIDTH, WIDTH)
    for path in paths:
        model.get_submodule(path).requires_grad_(False)
    return model


def decaying(named):
    """Weight decay moves even a parameter whose gradient is zero, unless it has none."""
    return torch.optim.SGD([parameter for _, parameter in named], lr=0.1, weight_decay=0.1, momentum=0.9)


@pytest.mark.parametrize(
    ("build", "plan"),
    [
        (partial(frozen, "embed", "layers.0"), "pp3"),
        (partial(frozen, "embed", "layers.0", "layers.1"), "pp3zero1"),
        (partial(frozen, "layers.1", "layers.2", "norm", "head"), "pp3"),
        (partial(frozen, "embed", tied=True), "pp2dp2zero1"),
    ],
    ids=["first stage", "first two stages", "last two stages", "tied embedding"],
)
def test_frozen_and_unused_parameters_stay_as_they_are(build, plan):
    assert_trains_alike(build, plan, optimizer=decaying)


class StopsTheGradient(LM):
    def body(self, x):
        return self.layers[1](self.layers[0](x).detach())


def test_a_stage_that_no_gradient_reaches():
    assert_trains_alike(partial(StopsTheGradient, tied=True), "pp2", optimizer=decaying)


class Blocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


class BlocksTheGradient(LM):
    def body(self, x):
        return self.layers[1](Blocks.apply(self.layers[1].norm(self.layers[0](x))))


def test_a_gradient_that_the_models_own_code_withholds_is_zero():
    def cut(sch):
        sch.cut_pipeline("layers.0")

    model, batch = noisy(BlocksTheGradient), tokens(4)
    job = partial(train_compiled, batches=[batch], config=sgd_config(4), weights=model.state_dict())
    (step,) = run_program(job, compiled(BlocksTheGradient, "pp2", schedule=cut), BlocksTheGradient)[0].steps
    model(**batch).backward()
    want = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    assert_same_tensors(step.gradients, want, "gradient")


class Normalises(MLP):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return super().forward(self.norm(x.mT).mT)


def test_each_stage_keeps_its_own_running_statistics():
    batches = [batch | {"labels": batch["input_ids"].roll(1)} for batch in token_batches(rows=4)]
    assert_trains_alike(partial(LM, mlp=Normalises), "pp2", batches, pooled=True)


def test_masks_do_not_cross_a_cut():
    class SharesAMask(LM):
        def body(self, x):
            mask = torch.ones(x.size(1), x.size(1), device=x.device).tril()
            for layer in self.layers:
                x = layer(mask @ x)
            return x

    source = compiled(SharesAMask, "pp2").source
    assert source.count("tril") == 2
    assert "pack" not in source
