"""All that differs between the supported releases of torch, DeepSpeed and transformers."""

import torch.distributed as dist
from torch.utils import checkpoint

# Before torch 2.13, these two had only the names that are deprecated since.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

# The generator that `checkpoint(use_reentrant=False)` runs around its function. Where the longer name exists, the
# shorter is a wrapper that torch no longer calls.
CHECKPOINT_GENERATOR = "_checkpoint_without_reentrant_generator"
if hasattr(checkpoint, f"{CHECKPOINT_GENERATOR}_impl"):
    CHECKPOINT_GENERATOR += "_impl"
