"""A parameter that PyTorch leaves without a gradient keeps its values and its optimizer state, under every plan."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dscc
from dscc.runtime.rank.usage import Passage, result_gate
from tests.models.tiny import LM, VOCAB, WIDTH
from tests.support.harness import assert_same_tensors, compiled, noisy, run_program, sgd_config, share, tokens


class Skips(nn.Module):
    """Tokens 4 and 5 have an expert each. Only the experts read the norm."""

    def __init__(self):
        super().__init__()
        self.norm, self.experts = nn.LayerNorm(WIDTH), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x, ids):
        out, normed = x.flatten(0, 1).clone(), self.norm(x.flatten(0, 1))
        for number, expert in enumerate(self.experts):
            if (mask := ids.flatten() == 4 + number).any():
                out[mask] += expert(normed[mask])
        return out.view_as(x)


class NeverSkips(Skips):
    """Its idle experts get a gradient of zero, and so decay."""

    def forward(self, x, ids):
        out = flat = x.flatten(0, 1)
        for number, expert in enumerate(self.experts):
            (token,) = torch.where(ids.flatten() == 4 + number)
            out = out.index_add(0, token, expert(self.norm(flat[token])))
        return out.view_as(x)


class Chooses(nn.Module):
    """It runs its own code, and only for a 3 reads its second argument."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, extra, ids):
        for number in (ids % 4).unique().tolist():
            x = x + (ids % 4 == number)[..., None] * self.experts[number](x + extra if number == 3 else x)
        return x


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.extra = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList([NeverSkips(), Skips(), Chooses()])
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        extra = self.extra(x)
        for layer in self.layers:
            x = layer(x, extra, input_ids) if isinstance(layer, Chooses) else layer(x, input_ids)
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def batch_of(*ids):
    """Two rows of each token, so that each micro-batch reaches other experts."""
    return {
        "input_ids": torch.tensor(ids).repeat_interleave(2)[:, None].repeat(1, 5),
        "labels": tokens(8, 5, seed=sum(ids))["input_ids"],
    }


BATCHES = [batch_of(*ids) for ids in ((4, 6, 4, 4), (4, 4, 5, 7), (0, 1, 0, 1), (5, 5, 5, 5), (7, 6, 5, 4))]
"""Experts idle from the start, and after a step; on one rank, and on all; and come back."""


def adamw(named):
    return torch.optim.AdamW(dict(named).values(), lr=0.01, eps=1e-4, weight_decay=1.0)


def momentum(named):
    return torch.optim.SGD(dict(named).values(), lr=0.05, momentum=0.9, dampening=0.5, weight_decay=0.2)


def trained(model, optimizer, batches, loss=lambda output: output):
    """The names that have a gradient in each step."""
    stepper, names = optimizer(model.named_parameters()), []
    for batch in batches:
        stepper.zero_grad()
        loss(model(**batch)).backward()
        names.append({name for name, x in model.named_parameters() if x.grad is not None})
        stepper.step()
    return names


def engine_for(program, optimizer=adamw, build=Routed, **zero):
    config = sgd_config(8, 2, gradient_clipping=0.0, zero_optimization=zero)
    del config["optimizer"]
    engine = dscc.initialize(program, config=config, optimizer=optimizer, weights=noisy(build).state_dict())
    engine.keep_gradients()
    return engine


def in_steps(engine, batches):
    names = []
    for batch in batches:
        engine.train_batch(share(engine, batch))
        names.append(set(engine.full_gradients()))
    return names, engine.full_state_dict()


def in_loop(engine, batches, loss=lambda output: output):
    names = []
    for batch in batches:
        for micro_batch in share(engine, batch):
            engine.backward(loss(engine(**micro_batch)))
            engine.step()
        names.append(set(engine.full_gradients()))
    return names, engine.full_state_dict()


def in_module(program, build, batches, loss=lambda output: output):
    module = program.module(weights=noisy(build).state_dict())
    names = trained(module, adamw, [next(share(module, batch, 8 // module.dp_size)) for batch in batches], loss)
    return names, module.full_state_dict()


def assert_as_in_pytorch(found, what, optimizer=adamw, build=Routed, batches=BATCHES, loss=lambda output: output):
    model, (names, state) = noisy(build), found
    start = {name: x.clone() for name, x in model.state_dict().items()}
    want = trained(model, optimizer, batches, loss)
    assert names is None or names == want, what
    updates = ({name: x[name] - start[name] for name in start} for x in (state, model.state_dict()))
    assert_same_tensors(*updates, f"{what}: update")


def at_each_stage(program, folder):
    found = {stage: in_steps(engine_for(program, stage=stage), BATCHES) for stage in (0, 3)}
    found["momentum"] = in_steps(engine_for(program, momentum, stage=1, offload_optimizer={"device": "cpu"}), BATCHES)
    found["loop"] = in_loop(engine_for(program, stage=2), BATCHES)
    found["module"] = in_module(program, Routed, BATCHES)
    for step, stage in enumerate((1, 3, 0, 2, 1)):
        engine = engine_for(program, stage=stage)
        if step:
            engine.load_checkpoint(folder)
        found["resumed"] = None, in_steps(engine, BATCHES[step : step + 1])[1]
        engine.save_checkpoint(folder)
    return found


@pytest.mark.slow
def test_at_each_zero_stage_in_each_loop_and_across_checkpoints(tmp_path):
    found = run_program(partial(at_each_stage, folder=tmp_path), compiled(Routed, "dp2", BATCHES[0]), Routed)[0]
    for key, result in found.items():
        assert_as_in_pytorch(result, key, momentum if key == "momentum" else adamw)


def under_zero_1(program):
    return in_steps(engine_for(program, stage=1), BATCHES)


def test_under_tensor_pipeline_and_expert_parallelism():
    program = compiled(Routed, "tp2pp2ep2", BATCHES[0], tuning={"recompute": "full"})
    assert_as_in_pytorch(run_program(under_zero_1, program, Routed)[0], program.plan)


class TwoHeads(LM):
    def __init__(self):
        super().__init__(depth=1)
        self.second = nn.Linear(WIDTH, VOCAB)

    def forward(self, input_ids, labels):
        x = self.norm(self.body(self.embed(input_ids)))
        first, second = self.loss(self.head(x), labels), self.loss(self.second(x), labels)
        return {"loss": first + second, "first": first}


def first_only(output):
    return output["first"]


def with_one_head(program):
    engines = (engine_for(program, build=TwoHeads, stage=stage) for stage in (0, 2, 3))
    found = [in_loop(engine, BATCHES[:2], first_only) for engine in engines]
    return [*found, in_module(program, TwoHeads, BATCHES[:2], first_only)]


def test_a_head_that_the_users_loss_leaves_out_stays():
    for found in run_program(with_one_head, compiled(TwoHeads, "tp2", BATCHES[0]), TwoHeads)[0]:
        assert_as_in_pytorch(found, "one head", build=TwoHeads, batches=BATCHES[:2], loss=first_only)


def test_a_model_without_such_parameters_has_no_gates():
    program = compiled(LM, "tp1")
    assert not program.manifest.training[0].gates and "count_rows" not in program.source


@pytest.mark.parametrize(
    ("is_open", "missed"),
    [
        ({"inner": True, "outer": True}, set()),
        ({"inner": True, "outer": False}, {"weight"}),
        ({"inner": False, "outer": True}, {"weight"}),
        ({"inner": True}, set()),
        ({"outer": True}, {"weight"}),
    ],
)
def test_a_gradient_must_pass_every_gate_and_another_stage_speaks_for_its_own(is_open, missed):
    gates = {"weight": ("inner",), "inner": ("outer",), "outer": (result_gate(0),)}
    assert Passage(gates, is_open | {result_gate(0): True}).missed() & {"weight"} == missed
