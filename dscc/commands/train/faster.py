"""The settings that would make a run on a GPU faster, for the notes at its start."""

from collections.abc import Iterator

from dscc.runtime.config.resolve import Resolved
from dscc.runtime.engine.program import Program
from dscc.runtime.program.device import is_importable, local_device
from dscc.runtime.spec.plan import Plan


def faster_settings(program: Program, plan: Plan, config: Resolved) -> Iterator[str]:
    """Notes on settings that would train faster on a GPU.

    None is a default, as each has a price: precision, time at the start, memory, or a package to install.
    """
    if local_device().type != "cuda":
        return
    manifest, zero = program.manifest, config.values["zero_optimization"]
    if config.dtype == "float32":
        yield "float32 leaves a GPU's tensor cores idle; --dtype bf16 uses them, with fp32 master weights"
    if not manifest.recipe.tuning.torch_compile:
        yield "--torch-compile fuses each layer's element-wise kernels, after a slower start"
    if config.zero == 2 and plan.replicas > 1 and "overlap_comm" not in zero:
        yield '"overlap_comm": true in the config reduces gradients beside backward, with a second bucket'
    spared = manifest.device.spared if manifest.device else ()
    for package in spared:
        if not is_importable(package):
            yield f"with {package} installed, its kernels would replace this model's slow form"
