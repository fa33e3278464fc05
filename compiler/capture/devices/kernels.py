"""Records calls of other packages' CUDA kernels, which cannot run on fake tensors, as nodes that can be split.

Each method has the name and the parameters of the function that it stands for. One that holds a whole layer, with its
projections, is recorded as the kernels that it is made of. What is not known here runs as the module's own code.
"""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dscc.compiler.capture.tensors import fake
from dscc.compiler.capture.tensors.aliasing import Untraceable
from dscc.compiler.capture.tensors.references import References
from dscc.runtime.ops.device_kernels import (
    CausalConvolution,
    ChunkScan,
    GatedDeltaRule,
    Kernel,
    KimiDeltaRule,
    SelectiveScan,
)
from dscc.runtime.system.patches import current, patched, unpatched

Record = Callable[..., Tensor]
"""From a kernel, a tensor like its result and its arguments, to its result."""

_KERNELS: tuple[type[Kernel], ...] = CausalConvolution, GatedDeltaRule, KimiDeltaRule, SelectiveScan, ChunkScan
_FUNCTIONS = {
    **{kernel.name: kernel.module for kernel in _KERNELS},
    "mamba_inner_fn": SelectiveScan.module,
    "mamba_split_conv1d_scan_combined": ChunkScan.module,
}
_PACKAGES = frozenset(kernel.package() for kernel in _KERNELS)
_NO_LIMITS = (0.0, math.inf)


def named_packages(references: References) -> set[str]:
    """The kernel packages that the model's functions would use. transformers keeps the name beside its slow form."""
    return references.enclosed_names & _PACKAGES


def loaded_packages() -> set[str]:
    return {module.partition(".")[0] for module in _FUNCTIONS.values() if module in sys.modules}


@contextmanager
def recording_kernels(references: References, record: Record) -> Iterator[None]:
    """Has `record` answer this thread's calls of the kernels."""
    calls, replacements = _Calls(record), {}
    for name, home in _FUNCTIONS.items():
        module = sys.modules.get(home)
        if module and hasattr(module, name):
            original = unpatched(getattr(module, name))
            replacements[id(original)] = _standing_in(current(module, name), getattr(calls, name))
    for name, loaded in list(sys.modules.items()):
        if loaded and name.partition(".")[0] in _PACKAGES:
            references.add_namespace(vars(loaded))
    with references.replacing(replacements), _allowing_kernels():
        yield


def _allowing_kernels() -> AbstractContextManager[None]:
    """transformers keeps to its slow forms under export, which a trace looks like."""
    hub_kernels = sys.modules.get("transformers.integrations.hub_kernels")
    if hub_kernels and hasattr(hub_kernels, "is_torchdynamo_exporting"):
        return patched(hub_kernels, "is_torchdynamo_exporting", lambda: False)
    return nullcontext()


def _standing_in(real: Callable[..., Any], recorded: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(real)
    def function(*args: Any, **kwargs: Any) -> Any:
        first = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        if not fake.is_fake(first) and first.is_cuda:  # A module's own code is being tried on a GPU.
            return real(*args, **kwargs)
        known = inspect.signature(recorded)
        unknown = {key: value for key, value in kwargs.items() if key not in known.parameters}
        defaults = inspect.signature(real).parameters
        for key, value in unknown.items():
            if key not in defaults or value is not defaults[key].default:
                raise Untraceable(f"forward calls {recorded.__name__} with {key}")
        try:
            call = known.bind(*args, **{key: value for key, value in kwargs.items() if key not in unknown})
        except TypeError as error:
            raise Untraceable(f"forward calls {recorded.__name__} with other arguments than dscc knows") from error
        return recorded(*call.args, **call.kwargs)

    return function


def _require_unused(**options: Any) -> None:
    for key, value in options.items():
        if value is not None and value is not False:
            raise Untraceable(f"forward calls a CUDA kernel with {key}")


class _Calls:
    def __init__(self, record: Record) -> None:
        self._record = record

    def causal_conv1d_fn(
        self, x: Tensor, weight: Tensor, bias: Any = None, seq_idx: Any = None, *, activation: Any = None
    ) -> Tensor:
        return self._record(CausalConvolution, x, x, weight, bias, seq_idx, activation)

    def chunk_gated_delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        scale: Any = None,
        *,
        use_qk_l2norm_in_kernel: bool = False,
        cu_seqlens: Any = None,
    ) -> tuple[Tensor, None]:
        args = q, k, v, g, beta, cu_seqlens, scale, use_qk_l2norm_in_kernel
        return self._record(GatedDeltaRule, v.to(q.dtype), *args), None

    def chunk_kda(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        scale: Any = None,
        *,
        use_qk_l2norm_in_kernel: bool = False,
        cu_seqlens: Any = None,
    ) -> tuple[Tensor, None]:
        args = q, k, v, g, beta, cu_seqlens, scale, use_qk_l2norm_in_kernel
        return self._record(KimiDeltaRule, v.to(q.dtype), *args), None

    def selective_scan_fn(
        self,
        u: Tensor,
        delta: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Any = None,
        z: Any = None,
        delta_bias: Any = None,
        delta_softplus: bool = False,
    ) -> Tensor:
        B, C = (x.squeeze(1) if x.ndim == 4 else x for x in (B, C))
        _require_unused(**{"a B or C that is constant or has groups": (B.ndim, C.ndim) != (3, 3)})
        return self._record(SelectiveScan, u, u.mT, delta, A, B, C, D, z, delta_bias, delta_softplus)

    def mamba_chunk_scan_combined(
        self,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        chunk_size: int,
        D: Any = None,
        z: Any = None,
        dt_bias: Any = None,
        *,
        seq_idx: Any = None,
        dt_softplus: bool = False,
        dt_limit: Any = _NO_LIMITS,
    ) -> Tensor:
        options = chunk_size, dt_softplus, tuple(dt_limit)
        return self._record(ChunkScan, x, x, dt, A, B, C, D, z, dt_bias, seq_idx, *options)

    def mamba_inner_fn(
        self,
        xz: Tensor,
        conv1d_weight: Tensor,
        conv1d_bias: Any,
        x_proj_weight: Tensor,
        delta_proj_weight: Tensor,
        out_proj_weight: Tensor,
        out_proj_bias: Any,
        A: Tensor,
        B: Any = None,
        C: Any = None,
        D: Any = None,
        delta_bias: Any = None,
        *,
        delta_softplus: bool = True,
        b_rms_weight: Any = None,
        c_rms_weight: Any = None,
        dt_rms_weight: Any = None,
        b_c_dt_rms_eps: float = 1e-6,
    ) -> Tensor:
        # The package's backward passes these norms' gradients on in a way of its own.
        _require_unused(b_rms_weight=b_rms_weight, c_rms_weight=c_rms_weight, dt_rms_weight=dt_rms_weight)
        _require_unused(B=B, C=C, **{"a complex A": A.is_complex()})
        x, gate = xz.chunk(2, dim=1)
        x = self.causal_conv1d_fn(x, conv1d_weight.squeeze(1), conv1d_bias, activation="silu").mT
        sizes = [delta_proj_weight.size(1), A.size(1), A.size(1)]
        step, B, C = F.linear(x, x_proj_weight).split(sizes, dim=-1)
        delta = F.linear(step, delta_proj_weight).mT
        scanned = self._record(SelectiveScan, gate, x, delta, A, B.mT, C.mT, D, gate, delta_bias, delta_softplus)
        return F.linear(scanned.mT, out_proj_weight, out_proj_bias)

    def mamba_split_conv1d_scan_combined(
        self,
        zxbcdt: Tensor,
        conv1d_weight: Tensor,
        conv1d_bias: Any,
        dt_bias: Tensor,
        A: Tensor,
        D: Tensor,
        chunk_size: int,
        *,
        seq_idx: Any = None,
        dt_limit: Any = _NO_LIMITS,
        activation: Any = "silu",
        rmsnorm_weight: Any = None,
        rmsnorm_eps: float = 1e-6,
        outproj_weight: Any = None,
        outproj_bias: Any = None,
        headdim: Any = None,
        ngroups: int = 1,
        norm_before_gate: bool = True,
    ) -> Tensor:
        heads, channels = D.size(0), conv1d_weight.size(0)
        width = heads * (headdim if D.ndim == 1 else D.size(1))
        _require_unused(**{"channels for an MLP": zxbcdt.size(2) != width + channels + heads})
        gate, mixed, step = zxbcdt.split([width, channels, heads], dim=-1)
        mixed = self.causal_conv1d_fn(mixed.mT, conv1d_weight, conv1d_bias, seq_idx, activation=activation).mT
        x, B, C = mixed.split([width, (channels - width) // 2, (channels - width) // 2], dim=-1)
        x, B, C = x.unflatten(2, (heads, -1)), B.unflatten(2, (ngroups, -1)), C.unflatten(2, (ngroups, -1))
        own_gate = gate.unflatten(2, (heads, -1)) if rmsnorm_weight is None else None
        y = self.mamba_chunk_scan_combined(
            x, step, A, B, C, chunk_size, D, own_gate, dt_bias, seq_idx=seq_idx, dt_softplus=True, dt_limit=dt_limit
        ).flatten(2)
        if rmsnorm_weight is not None:
            y = _gated_norm(y, gate, rmsnorm_weight, rmsnorm_eps, ngroups, gate_first=not norm_before_gate)
        return y if outproj_weight is None else F.linear(y, outproj_weight, outproj_bias)


def _gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, groups: int, *, gate_first: bool) -> Tensor:
    """An RMS norm of each group of channels, in fp32."""
    gain = F.silu(gate.float())
    wide = x.float() * gain if gate_first else x.float()
    grouped = wide.unflatten(2, (groups, -1)) if groups > 1 else wide
    scale = torch.rsqrt(grouped.pow(2).mean(-1, keepdim=True) + eps)
    normed = (grouped * scale).flatten(2) * weight.float()
    return (normed if gate_first else normed * gain).to(x.dtype)
