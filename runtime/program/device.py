"""The device that this process would train on, and whether a program's code is the model there."""

import importlib
import os
from typing import Any

import torch

from dscc.runtime.spec.manifest.device_use import DeviceUse
from dscc.runtime.system.launchers import local_rank

TRACED_TYPES = ("cpu", "cuda")
OF_THE_MACHINE = ("is_available", "device_count", "is_bf16_supported")
"""The questions that name no device."""


def local_device() -> torch.device:
    """This process's device, as DeepSpeed will choose it. This starts neither DeepSpeed nor CUDA."""
    may_use_cuda = os.environ.get("DS_ACCELERATOR", "cuda") == "cuda"
    count = torch.cuda.device_count() if may_use_cuda else 0
    if count:
        return torch.device("cuda", (local_rank() or 0) % count)
    return torch.device("cpu")


def ask(question: str) -> Any:
    """What `torch.cuda` says of this process's GPU."""
    name, _, attribute = question.partition(".")
    function = getattr(torch.cuda, name)
    answer = function() if name in OF_THE_MACHINE else function(local_device())
    return getattr(answer, attribute) if attribute else answer


def misfit(use: DeviceUse, device: torch.device) -> tuple[str, ...]:
    """Why the code is not the model on `device`, as lines of an error. Empty if it is."""
    if device.type != use.type and use.difference:
        return use.difference
    for answer in use.answers:
        if not answer.building and device.type != "cuda":
            continue
        here = _answer_here(answer.question)
        if here != answer.text:
            return answer.line, f"torch.cuda.{answer.question} was {answer.text} there, and is {here} on this machine"
    missing = [package for package in use.kernels if not is_importable(package)]
    return (f"it calls the kernels of {missing[0]}, which cannot be imported here",) if missing else ()


def unused_kernels(use: DeviceUse, device: torch.device) -> list[str]:
    """The packages that would make the code faster on `device`."""
    return [package for package in use.spared if device.type == "cuda" and is_importable(package)]


def is_importable(package: str) -> bool:
    try:
        importlib.import_module(package)
    except Exception:  # One that was built for another torch or CUDA fails in its own ways.
        return False
    return True


def _answer_here(question: str) -> str:
    try:
        return repr(ask(question))
    except (AssertionError, AttributeError, RuntimeError, ValueError):
        return "unknown"
