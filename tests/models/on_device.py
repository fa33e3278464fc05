"""Models that compute one thing on a CPU and another on a GPU, each in its own way."""

import warnings

import torch
from torch import nn
from torch.cuda import is_available
from torch.nn import functional as F

from tests.support.harness import VOCAB

WIDTH = 16
BF16 = torch.bfloat16


class Layer(nn.Module):
    """`way(layer, x)` is its forward."""

    def __init__(self, way):
        super().__init__()
        self.way, self.norm = way, nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.register_buffer("gain", torch.full((WIDTH,), 1.5))

    def mlp(self, x):
        return self.down(F.gelu(self.up(x)))

    def forward(self, x):
        return x + self.way(self, x)


class Model(nn.Module):
    """`around()` is the context of its second layer alone."""

    def __init__(self, way=Layer.mlp, around=torch.enable_grad):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.layers, self.around = nn.ModuleList(Layer(way) for _ in range(3)), around

    def forward(self, input_ids, labels):
        x = self.layers[0](self.embed(input_ids))
        with self.around():
            x = self.layers[1](x)
        logits = self.head(self.layers[2](x))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


def cuda_autocast():
    return torch.autocast("cuda", dtype=BF16)


def cpu_autocast():
    return torch.autocast("cpu", dtype=BF16)


def in_a_region(layer, x):
    with torch.autocast("cuda", dtype=BF16):
        return layer.mlp(x)


with warnings.catch_warnings(action="ignore"):  # Without a GPU, torch says that it switches this off.

    @torch.autocast("cuda", dtype=BF16)
    def decorated(layer, x):
        return layer.mlp(x)


def in_the_old_spelling(layer, x):
    with warnings.catch_warnings(action="ignore"), torch.cuda.amp.autocast(dtype=BF16):
        return layer.mlp(x)


def with_each_devices_lists(layer, x):
    """CUDA takes all of these to fp32, and `square` only by way of the `pow` in it. A CPU takes none."""
    with torch.autocast(x.device.type, dtype=BF16):
        a, b, c, d = layer.mlp(x).chunk(4, dim=-1)
        return torch.cat([F.layer_norm(a, [4]), b.exp(), c.softmax(-1), d.square()], dim=-1)


def outside_autocast(layer, x):
    with torch.autocast(x.device.type, enabled=False):
        return layer.mlp(x.float())


def asking_for_autocast(layer, x):
    return layer.mlp(x).float() * (2 if torch.is_autocast_enabled() else 1)


def on_the_host(layer, x):
    """What it moves to the CPU is there, and a GPU's autocast leaves it alone."""
    steps = torch.arange(WIDTH) / 7
    moved = steps.to(x.device)
    with torch.autocast("cuda", dtype=BF16):
        table = torch.outer(steps, steps) @ torch.outer(steps, steps)
    factor = 1 + steps.is_cuda + 2 * moved.is_cuda + 4 * x.cpu().is_cuda
    return factor * layer.mlp(x) @ table.to(x.device).sin() / WIDTH


def moving_to_the_gpu(layer, x):
    offset = torch.arange(WIDTH, device="cuda") + torch.ones(WIDTH).cuda() + torch.ones(WIDTH).to("cuda:0")
    return layer.mlp(x.cuda()) + offset / WIDTH


def insisting(layer, x):
    assert x.is_cuda
    return layer.mlp(x)


class Product(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.flatten(0, 1).T @ x.flatten(0, 1)


class Cube(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0].square()


def with_functions(layer, x):
    return layer.down(Cube.apply(Product.apply(x, layer.up.weight)).sin())


def untraceable(layer, x):
    """Its result is narrow only on a GPU, and so is the sum that the model then takes."""
    y = layer.mlp(layer.norm(x)) if x.abs().max() > 0 else x
    return y.to(BF16) if x.is_cuda else y


class Unmixed(Layer):
    def forward(self, x):
        return self.way(self, x)


class OwnCode(Model):
    def __init__(self, way, around=torch.enable_grad):
        super().__init__(around=around)
        self.layers[1] = Unmixed(way)
        self.layers[2].register_forward_pre_hook(lambda layer, args: args[0].sin().float())


def untraceable_anywhere(layer, x):
    return layer.mlp(layer.norm(x)) if x.abs().max() > 0 else x


def loss_by_device(output, batch):
    return output[0] * (3 if batch["labels"].is_cuda else 1)


QUESTIONS = {
    "is_cuda": lambda layer, x: x.is_cuda,
    "is_cpu": lambda layer, x: not x.is_cpu,
    "type": lambda layer, x: x.device.type == "cuda",
    "text": lambda layer, x: "cuda" in str(x.device),
    "equal": lambda layer, x: x.device != torch.device("cpu"),
    "parameter": lambda layer, x: next(layer.parameters()).device.type == "cuda",
    "buffer": lambda layer, x: layer.gain.is_cuda,
    "index": lambda layer, x: x.get_device() >= 0,
    "class": lambda layer, x: x.type() == "torch.cuda.FloatTensor",
    "instance": lambda layer, x: isinstance(x, torch.cuda.FloatTensor),
    "to": lambda layer, x: torch.ones(2).to(x).is_cuda,
    "type_as": lambda layer, x: torch.ones(2).type_as(x).is_cuda,
    "available": lambda layer, x: torch.cuda.is_available(),
    "imported": lambda layer, x: is_available(),
    "capability": lambda layer, x: x.is_cuda and torch.cuda.get_device_capability(x.device) >= (5, 0),
    "properties": lambda layer, x: x.is_cuda and torch.cuda.get_device_properties(0).major >= 5,
}


def branching(questions, layer, x):
    return layer.mlp(x) * (1 + sum(QUESTIONS[question](layer, x) for question in questions) / 8)
