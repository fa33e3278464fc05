"""Collectives on many tensors, in few messages."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

BUCKET_BYTES = 2**26
"""Enough for NCCL to reach a link's full rate, and little beside a device's memory."""


@torch.no_grad()
def in_buckets(collective: Callable[[Tensor], object], tensors: Iterable[Tensor], device: torch.device) -> None:
    """Changes `tensors` as `collective` changes flat tensors of their elements on `device`."""
    for bucket in _buckets(tensors):
        if len(bucket) == 1 and bucket[0].device == device and bucket[0].is_contiguous():
            collective(bucket[0].detach().view(-1))
            continue
        flat = torch.cat([x.flatten() for x in bucket]).to(device)
        collective(flat)
        parts = flat.to(bucket[0].device).split([x.numel() for x in bucket])
        torch._foreach_copy_(bucket, [part.view(x.shape) for part, x in zip(parts, bucket, strict=True)])


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    alike = defaultdict[tuple[torch.dtype, torch.device], list[Tensor]](list)
    for x in tensors:
        alike[x.dtype, x.device].append(x)
    for members in alike.values():
        bucket, size = list[Tensor](), 0
        for x in members:
            if bucket and size + x.nbytes > BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(x)
            size += x.nbytes
        yield bucket
