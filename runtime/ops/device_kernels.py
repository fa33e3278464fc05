"""Other packages' CUDA kernels for linear attention and Mamba, as emitted code calls them.

Each has one tensor as its result and its own backward, as an `autograd.Function` has. A package is imported only when
its kernel runs.
"""

import importlib
from typing import Any, ClassVar

from torch import Tensor

CHANNEL_STEP = 8
"""With the channels last in memory, the convolution takes only multiples of this, in its sizes and strides."""


class Kernel:
    module: ClassVar[str]
    name: ClassVar[str]
    dims: ClassVar[str]
    """As for `einsum`, with a term for each leading argument, which may be None. `_` marks a dim that is never sharded,
    `g` counts equal groups of the heads `h`, and a tensor may lack the last dims of its term."""

    @classmethod
    def package(cls) -> str:
        return cls.module.partition(".")[0]

    @classmethod
    def run(cls, *args: Any, **options: Any) -> Any:
        """An option that is None is left out, as an older release may not know it."""
        function = getattr(importlib.import_module(cls.module), cls.name)
        return function(*args, **{key: value for key, value in options.items() if value is not None})


class CausalConvolution(Kernel):
    module, name = "causal_conv1d", "causal_conv1d_fn"
    dims = "_c_, c_, c, __ -> _c_"

    @classmethod
    def apply(cls, x: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor | None, activation: Any) -> Any:
        """`rows` numbers the sequences that a row holds, and needs the channels last."""
        steps = x.size(1), x.stride(0), x.stride(2), x.storage_offset()
        if x.stride(1) != 1 or any(step % CHANNEL_STEP for step in steps):  # A rank's channels may be any number.
            x = x.contiguous() if rows is None else x.mT.contiguous().mT
        return cls.run(x, weight, bias, seq_idx=rows, activation=activation)


class GatedDeltaRule(Kernel):
    module, name = "fla.ops.gated_delta_rule", "chunk_gated_delta_rule"
    dims = "__g_, __g_, __h_, __h_, __h, _ -> __h_"

    @classmethod
    def apply(
        cls, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, ends: Tensor | None, scale: Any, normalise: bool
    ) -> Any:
        return cls.run(q, k, v, g=g, beta=beta, scale=scale, use_qk_l2norm_in_kernel=normalise, cu_seqlens=ends)[0]


class KimiDeltaRule(GatedDeltaRule):
    module, name = "fla.ops.kda", "chunk_kda"


class SelectiveScan(Kernel):
    module, name = "mamba_ssm.ops.selective_scan_interface", "selective_scan_fn"
    dims = "__c, _c_, c_, ___, ___, c, _c_, c -> _c_"

    @classmethod
    def apply(
        cls, x: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Any, gate: Any, bias: Any, softplus: bool
    ) -> Any:
        """`x` has its channels last, as the projection that makes `b` and `c` of it takes it."""
        return cls.run(x.mT, step, a, b, c, D=d, z=gate, delta_bias=bias, delta_softplus=softplus)


class ChunkScan(Kernel):
    module, name = "mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined"
    dims = "__h_, __h, h, __g_, __g_, h_, __h_, h, __ -> __h_"

    @classmethod
    def apply(
        cls,
        x: Tensor,
        step: Tensor,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        d: Tensor | None,
        gate: Tensor | None,
        bias: Tensor | None,
        rows: Tensor | None,
        chunk: int,
        softplus: bool,
        limits: tuple[float, float],
    ) -> Any:
        options = {"D": d, "z": gate, "dt_bias": bias, "seq_idx": rows, "dt_softplus": softplus, "dt_limit": limits}
        return cls.run(x, step, a, b, c, chunk, **options)
