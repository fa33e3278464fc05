"""The packages beside this file have the signatures of the real ones, in slow and plain PyTorch."""

from collections import defaultdict

import torch

SHAPES = defaultdict(list)
"""For each kernel, the shape of the first argument of each call."""


def launch(name, *tensors):
    for x in (x for x in tensors if x is not None):
        if type(x) not in (torch.Tensor, torch.nn.Parameter) or not x.is_cuda:
            raise RuntimeError(f"{name} takes only tensors with memory on a GPU")
    SHAPES[name].append(tuple(tensors[0].shape))
