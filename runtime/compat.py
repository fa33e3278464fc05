"""All that differs between the supported releases of torch, DeepSpeed and transformers."""

import torch.distributed as dist

# Before torch 2.13, these two had only the names that are deprecated since.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
