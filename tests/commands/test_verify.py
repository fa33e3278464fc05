"""`dscc verify` finds by itself what the compiler's own checks have missed."""

import contextlib
import random
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
from torch import Tensor

from dscc.commands.request import Request
from dscc.commands.verify import run
from dscc.compiler.capture import model as capturing
from dscc.compiler.capture.recording.recorder import Recorder
from dscc.compiler.capture.state.outside import Outside
from dscc.compiler.capture.tracer import Tracer
from dscc.compiler.ir.graph import Trace
from dscc.passes.loss import own_backward
from dscc.passes.loss.gates import Gating
from dscc.runtime.comm.hosts import rank_and_world
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.plan import Plan
from dscc.runtime.spec.tuning import Recompute
from tests.models.grammar import model_source
from tests.support.harness import run_ranks

PLANS, A_LAUNCH = ("tp2", "pp2", "dp2", "dp2zero1", "dp2zero2", "dp2zero3", "tp2sp"), 16
MODEL = """
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(64, 16), nn.Linear(16, 64)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        {setup}

    def forward(self, input_ids, labels):
        x = self.experts[0](self.embed(input_ids)) if {dense} else self.embed(input_ids)
        {body}
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())
{more}
"""
SKIPS_IDLE = """for number, expert in enumerate(self.experts):
            if (mine := input_ids % 3 == number).any():
                x = x.index_put((mine,), expert(x[mine]))"""
ADAM = "def optimizer(named):\n    return torch.optim.AdamW([p for _, p in named], lr=0.01, weight_decay=0.1)"
CLAMPS = """
class Clamps(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad.clamp(-2e-4, 2e-4))
"""
ADDS = """
class Adds(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, side: x.clone())
    backward = staticmethod(lambda ctx, grad: (grad, grad.new_ones(())))
"""
BY_IDENTITY = """
SCALES = {}
class Scaled(nn.Linear):
    def __init__(self, scale):
        super().__init__(16, 16)
        SCALES[id(self)] = scale
    def forward(self, x):
        return super().forward(x) * SCALES[id(self)]
"""
FREEZES = "self.experts[1].requires_grad_(False); x = self.experts[1](x); self.experts[1].requires_grad_(True)"
DROPS = """x = self.rnn(F.dropout(x, 0.5, self.training))[0][:, None]
        x = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * self.training)[:, 0]
        x = checkpoint(F.dropout1d, x, 0.5, self.training, use_reentrant=False)"""
UNREHEARSED = Tracer, "require_repeatable"
node_arguments = Recorder.node_arguments


def never_detaching(recorder, site, args, kwargs, **options):
    """`Recorder.node_arguments` as if it took no notice of `requires_grad_`."""
    frozen = [x for x in args if isinstance(x, Tensor) and x.ndim and x.is_floating_point() and not x.requires_grad]
    weights = [x for x in frozen if recorder.cell(x).first.op == "get_attr"]
    for x in weights:
        x.requires_grad_()
    return node_arguments(recorder, site, args, kwargs, **options)


KINDS = {
    "state in Python": (
        {"setup": "self.heat = 2.0", "body": "self.heat *= 0.7; x = x / self.heat"},
        UNREHEARSED,
        "step 2",
    ),
    "state that evaluation reads": (
        {"setup": "self.calls = 1", "body": "self.calls += self.training; x = x if self.training else x * self.calls"},
        UNREHEARSED,
        "evaluation",
    ),
    "state that only training reads, beside dropout": (
        {"setup": "self.heat = 2.0", "body": "self.heat *= 0.7; x = F.dropout(x / self.heat) if self.training else x"},
        UNREHEARSED,
        "step 2",
    ),
    "a block's trace that is reused for another": (
        {
            "setup": "self.blocks = nn.ModuleList([Scaled(1.0), Scaled(3.0)])",
            "body": "x = self.blocks[1](self.blocks[0](x))",
            "more": BY_IDENTITY,
        },
        (Outside, "tells_apart"),
        "the gradient of",
    ),
    "a lost requires_grad_": (
        {"body": f"{FREEZES}; x = self.experts[1](x)"},
        (Recorder, "node_arguments", never_detaching),
        "the gradient of experts.1.weight",
    ),
    "a tie by storage": (
        {"setup": "self.head.weight.data = self.embed.weight.data"},
        (capturing, "require_apart"),
        "the update of embed.weight",
    ),
    "rows that mix": ({"body": "x = x + x.roll(1, 0)"}, (Trace, "pool"), "the gradient of"),
    "a backward that sees a scaled gradient": (
        {"body": "x = Clamps.apply(x)", "more": CLAMPS},
        (own_backward, "_may_have_own_backward"),
        "the gradient of embed.weight",
    ),
    "an idle expert that is decayed": (
        {"body": SKIPS_IDLE, "dense": False, "more": ADAM},
        (Gating, "named"),
        "the update of experts.",
    ),
}
CONTROLS = {
    "idle experts under Adam": {"body": SKIPS_IDLE, "dense": False, "more": ADAM},
    "a side loss beside rows that mix": {"body": "x = Adds.apply(x + x.roll(1, 0), x.square().mean())", "more": ADDS},
    "a tensor attribute": {"setup": "self.gain = torch.ones(())", "body": "x = x * self.gain.mul_(0.9).clone()"},
    "a layer that evaluation skips": {"body": "x = F.dropout(self.experts[1](x)) if self.training else x"},
    "dropout of each kind": {"setup": "self.rnn = nn.GRU(16, 16, 2, batch_first=True, dropout=0.5)", "body": DROPS},
    "a draw that changes nothing": {"body": "x = F.dropout(x, 0.5, self.training) * (torch.rand(()) < 2)"},
    "noise": {"body": "x = x + torch.randn_like(x) if self.training else x"},
}


def verified(folder, source, plan, patched=(), **options):
    """The verdict and what was said. It runs on a rank, so that what is patched out stays so for all that runs."""
    file, said = Path(folder, f"rank{rank_and_world()[0]}_{abs(hash(source))}.py"), []
    file.write_text(source)
    with contextlib.ExitStack() as stack:
        for module in ("run", "judge"):
            stack.enter_context(patch(f"dscc.commands.verify.{module}.say", said.append))
        if patched:
            owner, name, *replacement = patched
            stack.enter_context(patch.object(owner, name, *replacement or [lambda *_, **__: {}]))
        try:
            same = run.run(Request(str(file), plan=Plan.parse(plan), **options), steps=3, length=8, seed=0)
        except DsccError as refusal:
            return "refused", str(refusal)
    return "same" if same else "differs", "\n".join(said)


def source(**parts):
    return MODEL.format(**{"setup": "", "body": "", "more": "", "dense": True} | parts)


def verify_kinds(folder):
    found = {name: verified(folder, source(**parts), "dp2", patched) for name, (parts, patched, _) in KINDS.items()}
    return found | {name: verified(folder, source(**parts), "dp2") for name, parts in CONTROLS.items()}


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    return run_ranks(partial(verify_kinds, tmp_path_factory.mktemp("verify")), 2, timeout=600)[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_is_found_with_its_fix_patched_out(verdicts, kind):
    verdict, said = verdicts[kind]
    assert verdict == "differs" and KINDS[kind][2] in said, said


@pytest.mark.slow
@pytest.mark.parametrize("control", CONTROLS)
def test_a_right_program_passes_its_updates_and_an_evaluation(verdicts, control):
    verdict, said = verdicts[control]
    assert verdict == "same" and "evaluation: loss" in said, said
    assert ("evaluation mode" in said) == (control == "noise"), said


def verify_random_models(folder, seeds):
    found = []
    for seed in seeds:
        rng = random.Random(seed)
        plan, recompute = rng.choice(PLANS), rng.choice([None, None, Recompute.FULL, Recompute.SELECTIVE])
        verdict, said = verified(folder, model_source(rng), plan, recompute=recompute)
        found.append((verdict, f"seed {seed} at {plan}, recomputing {recompute}:\n{said}"))
    return found


@pytest.mark.slow
def test_random_models_train_alike_or_are_refused(tmp_path, pytestconfig):
    count, found = pytestconfig.getoption("--random-models"), []
    for start in range(0, count, A_LAUNCH):
        seeds = range(start, min(start + A_LAUNCH, count))
        found += run_ranks(partial(verify_random_models, tmp_path, seeds), 2, timeout=900)[0]
    assert not [said for verdict, said in found if verdict == "differs"]
    assert sum(verdict == "same" for verdict, _ in found) >= count / 2, found
