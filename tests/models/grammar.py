"""Random small models, as source, built from constructs that a trace can miss."""

import random
import textwrap

PREAMBLE = """
import itertools, random
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

WIDTH, VOCAB, TABLE, LOG = 16, 32, {}, []

class Scaled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -0.5 * grad)

class Clamped(Scaled):
    backward = staticmethod(lambda ctx, grad: grad.clamp(-3e-4, 3e-4))

class Attach(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, side: x.clone())
    backward = staticmethod(lambda ctx, grad: (grad, grad.new_ones(())))
"""
# Each is what a module's constructor runs, and what its forward does to `x`. `{n}` makes names its own.
STATELESS = [
    ("self.a{n}, self.b{n} = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)", "x = x + self.b{n}(F.gelu(self.a{n}(x)))"),
    ("self.a{n} = nn.LayerNorm(WIDTH)", "x = self.a{n}(x)"),
    ("self.a{n} = nn.MultiheadAttention(WIDTH, 2, batch_first=True)", "x = x + self.a{n}(x, x, x)[0]"),
    ("self.a{n} = nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=4)", "x = x + self.a{n}(x.mT).mT"),
    ("self.a{n} = nn.GRU(WIDTH, WIDTH, batch_first=True)", "x = x + self.a{n}(x)[0]"),
    ("self.a{n} = nn.Linear(WIDTH, WIDTH).requires_grad_(False)", "x = x + self.a{n}(x)"),
    ("self.a{n} = nn.Linear(WIDTH, WIDTH)", "with torch.no_grad():\n    t = self.a{n}(x)\nx = x + t * self.a{n}(x)"),
    ("self.a{n} = nn.Linear(WIDTH, WIDTH)", "x = x + self.a{n}(x) if x.size(1) % 2 else x"),
    ("self.a{n} = nn.Linear(WIDTH, WIDTH)", "x = x + self.a{n}(x) if self.training else 2 * x"),
    ("self.a{n} = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))", "x = x + self.a{n}(x)"),
    (
        "self.a{n} = nn.Linear(WIDTH, WIDTH)",
        "x = x + torch.utils.checkpoint.checkpoint(self.a{n}, x, use_reentrant=False)",
    ),
    ("", "x = x.clone()\nx[:, 1:, :4] *= 2"),
    ("", "x = x + x.flip(1).cumsum(1) / x.size(1)"),
    ("", "x = x + (x.round() - x).detach() * 0.01"),
    ("", "x = x * (index + 1)"),
    ("", "x = x * (0.5 if torch.is_grad_enabled() else 1.0)"),
    ("", "x = x * 2 if x.abs().mean() > 1e-6 else x"),
]
ROUTED = [
    (
        "self.a{n} = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))",
        "for e, expert in enumerate(self.a{n}):\n    if (mine := ids % 3 == e).any():\n"
        "        x = x.index_put((mine,), expert(x[mine]))",
    ),
    (
        "self.a{n} = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))",
        "for e, expert in enumerate(self.a{n}):\n    x = x.index_put((ids % 3 == e,), expert(x[ids % 3 == e]))",
    ),
    ("self.a{n} = nn.Linear(WIDTH, WIDTH)", "if (ids != ids[:, :1]).any():\n    x = x + self.a{n}(x)"),
]
MIXING = [
    ("self.a{n} = nn.BatchNorm1d(WIDTH)", "x = x + self.a{n}(x.mT).mT"),
    ("", "x = x + 0.3 * x.roll(1, 0)"),
    ("", "x = x - 0.5 * x.sum(0) / x.size(0)"),
    ("", "x = x + F.pad(x.flatten(0, 1)[:-1], (0, 0, 1, 0)).view_as(x)"),
    ("self.a{n} = nn.MultiheadAttention(WIDTH, 2)", "x = x + self.a{n}(x, x, x)[0]"),
]
STATEFUL = [
    ("self.a{n} = 2.0", "self.a{n} = max(0.7 * self.a{n}, 0.1)\nx = x / self.a{n}"),
    ("self.a{n} = 0", "self.a{n} += 1\nx = x * (2 if self.a{n} > 2 else 1)"),
    ("self.a{n} = 0", "self.a{n} += 1"),
    ("self.a{n} = itertools.count(1)", "x = x / next(self.a{n})"),
    ("self.a{n} = random.Random(0)", "x = x * self.a{n}.uniform(0.5, 2)"),
    ("self.a{n} = np.random.default_rng(0)", "x = x * self.a{n}.uniform(0.5, 2)"),
    ("self.a{n} = np.ones(1)", "self.a{n} *= 0.9\nx = x * float(self.a{n}[0])"),
    ("self.a{n} = {{}}", "x = x + self.a{n}.get('mean', 0)\nself.a{n}['mean'] = x.detach().mean((0, 1))"),
    ("self.a{n} = None", "if self.a{n} is None:\n    self.a{n} = torch.arange(WIDTH) / WIDTH\nx = x + self.a{n}"),
    ("self.a{n} = {{}}", "x = x + self.a{n}.setdefault(int(x.size(1)), torch.arange(x.size(1))[:, None] / 9)"),
    ("self.a{n} = torch.ones(())", "self.a{n} *= 0.9\nx = x * self.a{n}.clone()"),
    ("type(self).a{n} = 1.0", "type(self).a{n} *= 0.9\nx = x * self.a{n}"),
    ("TABLE[id(self), {n}] = 1.0 + index", "x = x * TABLE[id(self), {n}]"),
    ("", "LOG.append(x.detach().norm())"),
    ("self.register_buffer('a{n}', torch.zeros(()))", "self.a{n} += self.training\nx = x * (1 + self.a{n} / 8)"),
    (
        "self.register_buffer('a{n}', torch.zeros(WIDTH), persistent={n} % 2 == 0)",
        "if self.training:\n    self.a{n}.lerp_(x.detach().mean((0, 1)), 0.5)\nx = x - self.a{n}",
    ),
    ("self.a{n} = nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH))", "x = x + self.a{n}(x)"),
    ("self.a{n} = nn.Linear(WIDTH, WIDTH)", "self.a{n}.weight.data.clamp_(-0.1, 0.1)\nx = x + self.a{n}(x)"),
]
BACKWARD = [
    ("", "x = x + Scaled.apply(x)"),
    ("", "x = Clamped.apply(x)"),
    ("", "x = Attach.apply(x, 0.1 * x.square().mean())"),
    ("self.a{n} = nn.Linear(WIDTH, WIDTH)", "x = Attach.apply(self.a{n}(x), 0.05 * self.a{n}.weight.square().sum())"),
    ("", "if x.requires_grad:\n    x = x.clone()\n    x.register_hook(lambda grad: grad.clamp(-3e-4, 3e-4))"),
    (
        "self.a{n} = nn.Tanh()\nself.a{n}.register_full_backward_hook(lambda _, into, out: (3 * into[0],))",
        "x = self.a{n}(x)",
    ),
    (
        "self.a{n} = nn.Linear(WIDTH, WIDTH)\nself.a{n}.register_forward_hook(lambda _, into, out: out.sin())",
        "x = x + self.a{n}(x)",
    ),
    (
        "self.a{n} = nn.Linear(WIDTH, WIDTH)",
        "self.a{n}.requires_grad_(False)\nt = self.a{n}(x)\nself.a{n}.requires_grad_(True)\nx = t + self.a{n}(x)",
    ),
    (
        "self.a{n}, self.b{n} = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)\nself.b{n}.weight = {tie}",
        "x = x + self.b{n}(self.a{n}(x).tanh())",
    ),
]
LOSSES = [
    "F.cross_entropy(logits, labels)",
    "F.cross_entropy(logits, labels, reduction='none').topk(4).values.mean()",
    "F.cross_entropy(logits, labels, reduction='sum') / len(labels) + 0.1 * logits.logsumexp(1).square().mean()",
    "F.cross_entropy(logits[labels > 0], labels[labels > 0], label_smoothing=0.1)",
]
MODEL = """
class Layer(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.up, self.down = index, nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)
{layer_setup}

    def forward(self, x, ids):
        index = self.index
{layer_body}
        return x + self.down(self.up(x).tanh())

class Net(nn.Module):
    def __init__(self, index=0):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.layers = nn.ModuleList(Layer(number) for number in range(2))
{setup}

    def forward(self, input_ids, labels):
        x, ids, index = self.embed(input_ids), input_ids, 0
        for layer in self.layers:
            x = layer(x, ids)
{body}
        logits, labels = self.head(x).flatten(0, 1), labels.flatten()
        return {loss}

def build_model():
    return Net()
"""


def model_source(rng: random.Random) -> str:
    def construct(number):
        (kind,) = rng.choices([STATELESS, ROUTED, MIXING, STATEFUL, BACKWARD], weights=[5, 2, 2, 2, 4])
        tie = rng.choice(["self.a{n}.weight", "nn.Parameter(self.a{n}.weight)"]).format(n=number)
        return [part.format(n=number, tie=tie) for part in rng.choice(kind)]

    def block(parts):
        return textwrap.indent("\n".join(parts), " " * 8)

    inside, after = [construct(n) for n in range(rng.randint(1, 3))], [construct(9)] * (rng.random() < 0.3)
    return PREAMBLE + MODEL.format(
        layer_setup=block(setup for setup, _ in inside),
        layer_body=block(body for _, body in inside),
        setup=block(setup for setup, _ in after),
        body=block(body for _, body in after),
        loss=rng.choice(LOSSES),
    )
