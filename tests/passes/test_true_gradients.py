"""A model's own backward code sees the gradient of the step's loss, however the step is split."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dscc
from dscc.runtime.rank.micro_batch import MicroBatch
from dscc.runtime.rank.own_code.true_gradients import Scaling
from tests.models.routed import Indexed
from tests.models.tiny import LM, MLP
from tests.support.harness import (
    assert_same_tensors,
    assert_trains_alike,
    compiled,
    lone_rank,
    noisy,
    run_program,
    sgd_config,
    share,
    tokens,
)

BOUND = 1e-3
SEEN = []


def with_backward(name, backward):
    """A Function that passes its first argument on. `backward` takes the gradient, and then the arguments."""

    def forward(ctx, *args):
        ctx.save_for_backward(*args)
        return args[0].view_as(args[0])

    methods = {"forward": forward, "backward": lambda ctx, grad: backward(grad, *ctx.saved_tensors)}
    members = {key: staticmethod(x) for key, x in methods.items()} | {"__module__": __name__}
    return type(name, (torch.autograd.Function,), members)


def clamped(grad):
    return grad.clamp(-BOUND, BOUND)


Clamp = with_backward("Clamp", lambda grad, x: clamped(grad))
RuledClamp = with_backward("RuledClamp", lambda grad, x: clamped(grad))
Reverse = with_backward("Reverse", lambda grad, x: -grad * (x > 0))
Normalise = with_backward("Normalise", lambda grad, x: grad / (grad.norm() + 1e-9))
Attach = with_backward("Attach", lambda grad, x, side: (grad, torch.ones_like(side)))
ClampAndAttach = with_backward("ClampAndAttach", lambda grad, x, side: (clamped(grad), torch.ones_like(side)))
SumPenalty = with_backward("SumPenalty", lambda grad, x: grad + 1e-3 * x.sign())
MeanPenalty = with_backward("MeanPenalty", lambda grad, x: grad + x / x.numel())
RootPenalty = with_backward("RootPenalty", lambda grad, x: grad + x / x.numel() ** 0.5)
dscc.register_rule(RuledClamp, "... -> ...")


class Watch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        SEEN.append(float(grad.square().sum()))
        return grad


@torch.library.custom_op("dscc_tests::clamp_gradient", mutates_args=())
def clamp_op(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


clamp_op.register_fake(torch.empty_like)
clamp_op.register_autograd(lambda ctx, grad: clamped(grad))


def hooked(x, hook):
    if x.requires_grad:
        x.register_hook(hook)
    return x


def node_hooked(x):
    if x.requires_grad:
        x.grad_fn.register_prehook(lambda grads: (clamped(grads[0]),))
    return x


class Clip(nn.Module):
    def forward(self, x):
        return hooked(x, clamped)


class Pair(nn.Module):
    def forward(self, x):
        return 2 * x, Attach.apply(hooked(3 * x, clamped), x.square().mean())


def weights_side_loss(self, h):
    return Attach.apply(h, 0.05 * self.up.weight.square().sum())


def masked_side_loss(self, h):
    mask = (torch.arange(h.size(1)) % 2).expand(h.shape[:2])
    return Attach.apply(h, (h.square().mean(-1) * mask).sum() / h.size(0))


def own_code(inner):
    return lambda self, h: inner(self, h) if h.isfinite().all() else h


EXACT = {
    "function": lambda self, h: Clamp.apply(h),
    "ruled function": lambda self, h: RuledClamp.apply(h),
    "custom op": lambda self, h: clamp_op(h),
    "tensor hook": lambda self, h: hooked(h, clamped),
    "hook on an input": lambda self, h: self.clip(h),
    "unused result": lambda self, h: self.pair(h)[0],
    "node hook": own_code(lambda self, h: node_hooked(h)),
    "module hook": lambda self, h: self.hooked(h),
    "function in own code": own_code(lambda self, h: Clamp.apply(h)),
    "side loss of weights": weights_side_loss,
    "side mean": lambda self, h: Attach.apply(h, h.square().mean()),
    "side sum": lambda self, h: Attach.apply(h, 1e-3 * h.square().sum()),
    "side sum over rows": masked_side_loss,
    "side loss and clamp": lambda self, h: ClampAndAttach.apply(h, h.square().mean()),
    "sum penalty": lambda self, h: SumPenalty.apply(h),
    "mean penalty": lambda self, h: MeanPenalty.apply(h),
    "side mean in own code": own_code(lambda self, h: Attach.apply(h, h.square().mean())),
    "side sum in own code": own_code(lambda self, h: Attach.apply(h, 1e-3 * h.square().sum())),
    "weights' side loss in own code": own_code(weights_side_loss),
}
INDIVISIBLE = {
    "norm of the gradient": lambda self, h: Normalise.apply(h),
    "function on a weight": lambda self, h: h * Clamp.apply(self.up.bias),
    "hook on a weight": lambda self, h: h * hooked(self.up.bias + 1, clamped),
    "hook on a pooled value": lambda self, h: h + hooked(h.mean((0, 1)), clamped),
    "neither sum nor mean": lambda self, h: RootPenalty.apply(h),
    "mean and clamp": own_code(lambda self, h: ClampAndAttach.apply(h, h.square().mean())),
}
CASES = EXACT | INDIVISIBLE | {"linear": lambda self, h: Reverse.apply(h), "watch": lambda self, h: Watch.apply(h)}
CASES["hook on a shared input"] = lambda self, h: h + self.clip(h)


def part(name):
    """A class for each case, as one module that runs its own code makes all of its class do so."""

    def build(self):
        MLP.__init__(self)
        self.clip, self.pair = Clip(), Pair()
        if name == "module hook":
            self.hooked = nn.Tanh()
            self.hooked.register_full_backward_hook(lambda module, into, out: (clamped(into[0]),))

    def forward(self, x):
        return self.down(inner(self, F.gelu(self.up(x))))

    inner = CASES[name]
    return type("Part", (MLP,), {"__init__": build, "forward": forward})


def model(*names):
    built = LM(len(names))
    for layer, name in zip(built.layers, names, strict=True):
        layer.mlp = part(name)()
    return built


def original_gradients(build, batch):
    original = noisy(build)
    original(**batch).backward()
    return {name: x.grad for name, x in original.named_parameters()}


def gradients_in_parts(build, batch, sizes, loss_scale=1.0):
    """What ranks with micro-batches of `sizes` rows would average, in this process. Returns the program too."""
    program, ranks = compiled(build, "tp1"), len(sizes)
    module = lone_rank(program, noisy(build).state_dict())
    module.parts, module.scaling = ranks, Scaling(ranks, loss_scale, 1.0)
    object.__setattr__(module._mesh.replicas, "size", ranks)
    parts = [dict(zip(batch, x, strict=True)) for x in zip(*(x.split(sizes) for x in batch.values()), strict=True)]
    work = [MicroBatch(module.variant(x, training=True), x) for x in parts]
    module.load(work, sum(part.counts() for part in work).float(), ranks * loss_scale)
    for _ in work:
        module().backward()
    return {name: x.grad / (ranks * loss_scale) for name, x in module.held.items()}, program


@pytest.mark.parametrize("name", EXACT)
def test_unequal_micro_batches_and_a_loss_scale_change_no_gradient(name):
    build, batch = partial(model, name), tokens(9)
    found, program = gradients_in_parts(build, batch, [2, 3, 4], loss_scale=1024.0)
    assert_same_tensors(found, original_gradients(build, batch), "gradient")
    assert not any("side loss" in note for note in program.notes)


@pytest.mark.parametrize("name", INDIVISIBLE)
def test_code_that_needs_the_whole_gradient_gets_it_or_is_refused(name):
    build, batch = partial(model, name), tokens(4)
    found, program = gradients_in_parts(build, batch, [4], loss_scale=1024.0)
    assert_same_tensors(found, original_gradients(build, batch), "gradient")
    module = lone_rank(program, noisy(build).state_dict())
    module.parts = 2
    with pytest.raises(dscc.DsccError, match=r"(?s)the backward of .* comes in 2 parts.*one micro-batch"):
        module.variant(batch, training=True)


class Balanced(Indexed):
    """As DeepSeek's routers add their balancing term."""

    def forward(self, x):
        odds = self.router(x).flatten(0, 1).softmax(-1)
        shares = F.one_hot(odds.topk(self.top_k).indices, self.count).float().mean((0, 1))
        return Attach.apply(super().forward(x), 5 * (shares * odds.mean(0)).sum())


class BalancedInOwnCode(Balanced):
    def forward(self, x):
        return super().forward(x) if x.isfinite().all() else x


@pytest.mark.parametrize("layer", [Balanced, BalancedInOwnCode])
def test_a_routers_side_loss_is_the_mean_of_the_micro_batches(layer):
    build, batch = partial(LM, 1, moe=layer), tokens(4) | {"labels": tokens(4, seed=1)["input_ids"]}
    found, program = gradients_in_parts(build, batch, [2, 2])
    first, second = (original_gradients(build, {k: x.chunk(2)[n] for k, x in batch.items()}) for n in range(2))
    assert_same_tensors(found, {name: (first[name] + second[name]) / 2 for name in first}, "gradient")
    assert program.manifest.training[0].pools and not program.manifest.training[0].mixing


def test_linear_code_is_called_as_it_is():
    assert "ScaledGradient" not in compiled(partial(model, "linear"), "dp2").source


def test_code_that_only_looks_sees_the_true_gradient():
    build, batch = partial(model, "watch"), tokens(4)
    SEEN.clear()
    original_gradients(build, batch)
    gradients_in_parts(build, batch, [2, 2])
    assert sum(SEEN[-2:]) == pytest.approx(SEEN[0], rel=1e-4)


MIXED = partial(model, "ruled function", "tensor hook", "side mean", "side mean in own code")


def test_it_holds_under_every_axis():
    program = assert_trains_alike(MIXED, "tp2pp2dp2sp", tuning={"recompute": "full"})
    assert next(x for x in program.manifest.parameters if x.name == "layers.0.mlp.up.weight").assignment


def in_each_loop(program, *, weights, batch):
    found = {}
    for stage in (2, 3):
        config = sgd_config(8, 2, zero_optimization={"stage": stage})
        engine = dscc.initialize(program, config=config, weights=weights)
        engine.keep_gradients()
        if stage == 3:
            engine.train_batch(share(engine, batch))
        for micro_batch in share(engine, batch) if stage == 2 else ():
            engine.backward(engine(**micro_batch))
            engine.step()
        found[f"zero{stage}"] = engine.full_gradients()

    module = program.module(weights=weights)
    (own,) = share(module, batch, 4)
    module.head.weight.register_hook(lambda grad: found.update(hook=grad.clone()))
    module(**own).backward()
    found["module"] = {name: x.grad.clone() for name, x in module.named_parameters()}
    return found


def refusal(program, weights, batch, register):
    module = program.module(weights=weights)
    register(module.head.weight)
    with pytest.raises(dscc.DsccError) as error:
        module(**next(share(module, batch, 4))).backward()
    return str(error.value)


def loops_and_hooks(program, *, weights, batch):
    found = in_each_loop(program, weights=weights, batch=batch)
    assert "is not linear" in refusal(program, weights, batch, lambda x: x.register_hook(clamped))
    assert "post-accumulate" in refusal(program, weights, batch, lambda x: x.register_post_accumulate_grad_hook(print))
    whole = compiled(partial(model, "norm of the gradient"), "dp2")
    with pytest.raises(dscc.DsccError, match=r"Normalise .*comes in 4 parts"):
        dscc.initialize(whole, config=sgd_config(8, 2))
    return found


def test_it_holds_in_every_loop_and_for_hooks_on_parameters():
    batch = tokens(8) | {"labels": tokens(8, seed=1)["input_ids"]}
    job = partial(loops_and_hooks, weights=noisy(MIXED).state_dict(), batch=batch)
    first, second = run_program(job, compiled(MIXED, "dp2"), MIXED)
    want = original_gradients(MIXED, batch)
    for loop in ("zero2", "zero3", "module"):
        assert_same_tensors(first[loop], want, loop)
    torch.testing.assert_close(first["hook"] + second["hook"], want["head.weight"])


def test_a_hook_on_an_input_that_other_code_reads_is_refused():
    with pytest.raises(dscc.DsccError, match=r"layers\.0\.mlp\.clip puts a hook on an input"):
        compiled(partial(model, "hook on a shared input"), "tp1")


def hooked_before_it_is_registered():
    built, weight = LM(), nn.Parameter(torch.ones(16))
    weight.register_hook(clamped)
    built.norm.weight = weight
    return built


def test_a_hook_that_a_constructor_puts_on_a_parameter_is_refused():
    with pytest.raises(dscc.DsccError, match=r"norm\.weight has a hook"):
        compiled(hooked_before_it_is_registered, "tp1")
