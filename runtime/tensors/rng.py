"""Random streams that are named by numbers, and leave the caller's own stream alone."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._compile import _disable_dynamo


@contextmanager
def seeded(device: torch.device, *name: int) -> Iterator[None]:
    """Inside, the CPU and `device` draw from a stream that depends on `name` alone."""
    seed = int.from_bytes(hashlib.sha256(repr(name).encode()).digest()[:7], "little")
    accelerated = device.type != "cpu"
    with torch.random.fork_rng([device] if accelerated else [], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if accelerated:
            torch.get_device_module(device).manual_seed(seed)
        yield


@_disable_dynamo  # It would warn of the break, at length.
def next_seed() -> int:
    """A name for a further stream, drawn from the present one."""
    return int(torch.randint(2**62, (), device="cpu"))
