"""Two kernels of the trainers' libraries, in ops that the compiler can trace, split and fuse."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.integrations import neftune

from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.patches import patched


@contextmanager
def traceable_head() -> Iterator[None]:
    """TRL's own `forward` for log-probabilities is traced, but for its kernel, which takes the whole weight."""
    utils = sys.modules.get("trl.trainer.utils")
    if not hasattr(utils, "_ChunkedLogProbFunction") or utils is None:
        yield
        return
    with (
        patched(utils._ChunkedLogProbFunction, "apply", staticmethod(_per_token)),
        # With Triton it would select the labelled places itself, and the compiler could not see which they are.
        patched(utils, "_use_triton", lambda device: False),
    ):
        yield


def traceable_noise() -> AbstractContextManager[None]:
    """Inside, the trainer adds NEFTune's noise without turning a size into a tensor, and that into a number."""
    return patched(neftune, "neftune_post_forward_hook", _with_noise)


def _with_noise(module: Any, inputs: Any, output: Tensor) -> Tensor:
    if not module.training:
        return output
    elements = output.new_full((), output.size(1) * output.size(2), dtype=torch.float32)
    noisy: Tensor = output + (2 * torch.rand_like(output) - 1) * (module.neftune_noise_alpha * elements.rsqrt())
    return noisy


def _per_token(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    cap: float | None,
    scale: float,
    wanted: Sequence[str],
    support_ids: Tensor | None,
    score_ids: Tensor | None,
) -> tuple[Tensor | None, ...]:
    if support_ids is not None or score_ids is not None:
        raise DsccError("dscc does not serve support_ids and score_ids of TRL's head")
    logits = F.linear(hidden, weight, bias).to(torch.promote_types(hidden.dtype, torch.float32))
    if scale != 1:
        logits = logits * scale
    if cap is not None:
        logits = torch.tanh(logits / cap) * cap
    if temperature != 1:
        logits = logits / temperature
    log_p = logits.log_softmax(-1)
    return (
        log_p.gather(-1, targets.unsqueeze(-1)).squeeze(-1),
        -(log_p.exp() * log_p).sum(-1) if "entropy" in wanted else None,
        (2 * log_p.detach()).logsumexp(-1) if "log_sum_sq_probs" in wanted else None,
        logits.detach().mean(-1) if "mean_logits" in wanted else None,
        logits.argmax(-1) == targets if "is_top1" in wanted else None,
        None,
    )
