"""`replace_moe`: upcycling, its options, and its two back ends."""

import re
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dscc
from dscc.compiler.capture.calling import loss_of
from dscc.runtime.ops.experts.dispatch import combine, dispatch
from dscc.runtime.ops.experts.layer import MoE, balancing
from dscc.runtime.spec.moe_options import MoeOptions
from tests.models import tiny
from tests.support.harness import assert_close, assert_same_tensors, noisy, run_ranks, sgd_config, share, tokens
from tests.support.paths import ROOT


def upcycled(model=tiny.build_model, *paths, **options):
    sch = dscc.create_schedule(model, example=tokens(2))
    sch.replace_moe(*paths, **{"experts": 4} | options)
    return sch


@pytest.mark.parametrize("impl", ["dscc", "deepspeed"])
@pytest.mark.parametrize("top_k", [1, 2, 3])
def test_upcycling_keeps_the_loss_and_the_router_learns(impl, top_k):
    dense, batch = noisy(tiny.build_model), tokens()
    # With one expert a token, the loss itself must reach the router.
    model = upcycled(dense, "mlp", top_k=top_k, impl=impl, balancing_weight=0.01 * (top_k > 1)).model()
    (loss := loss_of(model, batch, None)).backward()
    assert_close(loss.item(), dense(**batch).item(), "the loss", 1e-6)
    routers = [p for p in model.parameters() if p.shape == (4, tiny.WIDTH)]
    assert len(routers) == 2 and all(router.grad.abs().max() > 1e-5 for router in routers)
    assert isinstance(dense.layers[0].mlp, tiny.MLP)


def one_step(batch, weights, program):
    engine = dscc.initialize(program, config=sgd_config(len(batch["labels"])), weights=weights)
    engine.keep_gradients()
    return engine.train_batch(share(engine, batch)).item(), engine.routing, engine.full_gradients()


def on_saved(job, folder):
    return job(dscc.load(folder))


@pytest.mark.parametrize(
    ("plan", "options"),
    [
        ("pp2ep2", {"fp32_gate": True}),
        ("tp2ep2", {"top_k": 1, "capacity_factor": 0.75}),
        ("ep2zero2", {"impl": "deepspeed"}),
    ],
)
def test_a_saved_program_trains_like_the_changed_model(plan, options, tmp_path):
    sch, batch = upcycled(tiny.__file__, "mlp", balancing_weight=0.3, **options), tokens(8)
    model = noisy(sch.model)
    dscc.compile(sch, plan=plan).save(tmp_path)
    job = partial(on_saved, partial(one_step, batch, model.state_dict()), tmp_path)
    loss, routing, gradients = run_ranks(job, dscc.Plan.parse(plan).world)[0]

    want, terms, labels = 0, 0, (batch["labels"] >= 0).sum()
    for start in range(0, 8, 2):
        part = {key: x[start : start + 2] for key, x in batch.items()}
        with balancing() as balance:
            want += model(**part) * (part["labels"] >= 0).sum() / labels
        terms += balance.total / 4
    (want + terms).backward()
    assert_close(loss, want.item(), "the loss")
    assert_close(routing.balancing_loss, terms.item(), "the balancing loss")
    assert_same_tensors(gradients, {name: p.grad for name, p in model.named_parameters()}, "the gradient")
    # The balancing term counts every place. Under a capacity the experts' rows have a count of their own,
    # so the last layer's get only the places that have a label.
    last = labels if "capacity_factor" in options else 8 * 9
    for (path, load), count in zip(routing.load.items(), (8 * 9, last), strict=True):
        assert sum(load) + routing.dropped[path] == count * options.get("top_k", 2)
        assert (routing.dropped[path] > 0) == ("capacity_factor" in options)


def test_a_full_expert_keeps_first_choices_and_early_tokens():
    layer = MoE(2, [nn.Identity(), nn.Identity()], MoeOptions(experts=2, top_k=2, capacity_factor=0.5))
    layer.router.weight.data = torch.eye(2)
    x = torch.tensor([[1.0, 2.0], [2.0, 1.0], [2.0, 1.0], [2.0, 1.0]])
    first, second = torch.tensor([2.0, 1.0]).softmax(0)
    # Each expert has room for two: tokens 1 and 2 fill the first; token 0, then token 1's second choice, the other.
    assert torch.allclose(layer(x), x * torch.tensor([first, first + second, first, 0])[:, None])


def test_the_balancing_loss_is_one_when_even_and_grows_when_not():
    layer = MoE(2, [nn.Identity(), nn.Identity()], MoeOptions(experts=2, top_k=1, balancing_weight=1))
    layer.router.weight.data = 50 * torch.eye(2)
    for x, want in ((torch.eye(2), 1), (torch.eye(2)[[0, 0]], 2)):
        with balancing() as balance:
            layer(x)
        assert balance.total.item() == pytest.approx(want)


def test_the_users_own_expert():
    def narrow(mlp):
        return tiny.MLP(mlp.up.out_features // 2)

    for expert in (tiny.MLP(12), narrow):
        program = dscc.compile(upcycled(tiny.build_model, "layers.1.mlp", expert=expert), plan="ep2")
        shapes = {x.name: x.shape for x in program.manifest.parameters if x.name.endswith("up.weight")}
        assert shapes == {"layers.0.mlp.up.weight": (24, 16)} | {
            f"layers.1.mlp.experts.{number}.up.weight": (12, 16) for number in range(4)
        }


def test_without_a_path_the_mlps_are_found_and_the_printed_step_repeats_it():
    sch, again = upcycled(top_k=1, capacity_factor=1.5), dscc.create_schedule(tiny.build_model, example=tokens(2))
    assert str(sch) == 'sch.replace_moe(".layers.0.mlp", ".layers.1.mlp", experts=4, top_k=1, capacity_factor=1.5)'
    exec(str(sch), {"sch": again})
    first, second = (dscc.compile(each, plan="ep2") for each in (sch, again))
    assert first.source == second.source
    assert any("mixes the rows of a batch for a router, so the result depends" in note for note in first.notes)


@pytest.mark.parametrize("dora", [False, True])
def test_a_linear_layer_with_an_adapter_is_no_mlp(dora):
    lora = {"r": 2, "target_modules": "all-linear", "use_dora": dora}
    sch = dscc.create_schedule(ROOT / "examples" / "model.py", args={"layers": 1}, lora=lora)
    sch.replace_moe(experts=2)
    assert [path.rpartition(".")[2] for step in sch.steps for path in step.paths] == ["mlp"]


@pytest.mark.parametrize("mix", [lambda x: x.roll(1, 1), lambda x: x - x.mean(1, keepdim=True), lambda x: x.flip(0)])
def test_a_module_that_mixes_tokens_is_no_mlp(mix):
    class Mixer(tiny.MLP):
        def forward(self, x):
            return self.down(mix(self.up(x)))

    with pytest.raises(dscc.DsccError, match="does not treat each token by itself"):
        upcycled(tiny.LM(mlp=Mixer), "mlp")


def test_a_shared_mlp_stays_shared_and_the_router_takes_its_dtype():
    dense = tiny.LM().double()
    dense.layers[1].mlp = dense.layers[0].mlp
    model = upcycled(dense).model()
    assert isinstance(model.layers[0].mlp, MoE) and model.layers[0].mlp is model.layers[1].mlp
    assert_close(model(**tokens()).item(), dense(**tokens()).item(), "the loss", 1e-12)


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("mlp", {"top_k": 5}, "top_k must be from 1 to the number of experts, 4, not 5"),
        ("mlp", {"experts": 2.5}, "experts must be a whole number"),
        ("mlp", {"capacity_factor": 0}, "capacity_factor must be above 0"),
        ("mlp", {"impl": "tutel"}, "impl must be 'dscc' or 'deepspeed'"),
        ("mlp", {"use_tutel": True}, "use_tutel is an option of DeepSpeed's layer"),
        ("mlp", {"impl": "deepspeed", "use_tutel": True}, "Tutel, which is not installed"),
        ("mlp", {"expert": lambda mlp: None}, "must return a module"),
        ("attention", {}, "layers.0.attention: it does not treat each token by itself"),
        ("embed", {}, "embed: its input has no features"),
    ],
)
def test_bad_options_are_refused(path, options, message):
    with pytest.raises(dscc.DsccError, match=re.escape(message)):
        upcycled(tiny.build_model, path, **options)


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(st.integers(1, 6), st.integers(1, 3), st.integers(0, 99))
def test_dispatch_and_combine_are_the_ops_that_they_replace(count, k, seed):
    generator = torch.Generator().manual_seed(seed)
    x, weights = (torch.randn(count, n, dtype=torch.float64, generator=generator).requires_grad_() for n in (3, k))
    order, scales = torch.randperm(count * k, generator=generator), torch.arange(1.0, count * k + 1)[:, None]
    got = combine(dispatch(x, order, k) * scales, order, weights)
    want = ((x[order // k] * scales)[order.argsort()].view(count, k, 3) * weights[..., None]).sum(1)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), (x, weights)) for y in (got, want)))
