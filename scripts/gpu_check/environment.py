"""The first part, run as a module: are the packages there, and can a rank use its GPU and NCCL?"""

import json
import multiprocessing
import os
import platform
import sys
from pathlib import Path
from typing import Any

from gpu_check import wheels


def rank_facts() -> dict[str, Any]:
    import torch
    import torch.distributed as dist

    from dscc.runtime.adapter.world import join_world

    ones = torch.ones(8, 8, dtype=torch.bfloat16, device=join_world())
    dist.all_reduce(ones)
    if (total := (ones @ ones).sum().item()) != 8**3:
        raise RuntimeError(f"a matmul of ones sums to {total}, and should to {8**3}")
    gpu = torch.cuda.get_device_properties(ones.device)
    return {
        "GPUs": torch.cuda.device_count(),
        "GPU": f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, compute capability {gpu.major}.{gpu.minor}",
        "CUDA": torch.version.cuda or "none",
        "backend": f"{dist.get_backend()} {'.'.join(map(str, torch.cuda.nccl.version()))}",
        "ranks start by": multiprocessing.get_start_method(),
    }


def check(device: str, facts: dict[str, Any]) -> None:
    """`facts` keeps what was found before any failure."""
    facts |= {"Python": platform.python_version(), "CPU": f"{platform.machine()}, {os.cpu_count()} cores"}
    missing = []
    for requirement in wheels.requirements():
        version = facts[requirement.name] = wheels.installed_version(requirement.name) or "missing"
        if version == "missing":
            missing.append(requirement.name)
        elif not wheels.is_met(requirement):
            facts[requirement.name] += f", where dscc asks for {requirement.specifier}"
    if missing:
        sys.exit(f"missing: {', '.join(missing)}; install them, or pass --wheels DIR")

    from dscc.runtime.launch.local import launch
    from tests.support.devices import ranks_on, why_unavailable
    from tests.support.harness import PRELOAD

    if reason := why_unavailable(device):
        sys.exit(reason)
    with ranks_on(device, PRELOAD):
        facts |= launch(rank_facts, 1, timeout=120, preload=PRELOAD)[0]


def main(device: str, markdown: str, data: str) -> None:
    facts: dict[str, Any] = {}
    try:
        check(device, facts)
    finally:
        Path(data).write_text(json.dumps(facts))
        Path(markdown).write_text("".join(f"- {name}: {value}\n" for name, value in facts.items()))


if __name__ == "__main__":
    main(*sys.argv[1:])
