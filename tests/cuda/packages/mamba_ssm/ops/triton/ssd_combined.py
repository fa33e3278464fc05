import math

import torch
from causal_conv1d import causal_conv1d_fn
from kernel_calls import launch
from torch.nn import functional as F


def mamba_chunk_scan_combined(
    x,
    dt,
    A,
    B,
    C,
    chunk_size,
    D=None,
    z=None,
    dt_bias=None,
    initial_states=None,
    seq_idx=None,
    cu_seqlens=None,
    dt_softplus=False,
    dt_limit=(0.0, math.inf),
    return_final_states=False,
):
    launch("chunk scan", x, dt, A, B, C, D, dt_bias)
    assert dt_softplus and (z, initial_states, seq_idx, return_final_states) == (None, None, None, False)
    B, C = (groups.repeat_interleave(x.size(2) // groups.size(2), dim=2) for groups in (B, C))
    dt, state, results = F.softplus(dt + dt_bias).clamp(*dt_limit)[..., None, None], 0, []
    for t in range(x.size(1)):
        state = state * (dt[:, t] * A[:, None, None]).exp() + dt[:, t] * x[:, t, :, :, None] * B[:, t, :, None]
        results.append((state * C[:, t, :, None]).sum(3))
    return torch.stack(results, 1) + x * D[:, None]


def mamba_split_conv1d_scan_combined(
    zxbcdt,
    conv1d_weight,
    conv1d_bias,
    dt_bias,
    A,
    D,
    chunk_size,
    initial_states=None,
    seq_idx=None,
    dt_limit=(0.0, math.inf),
    return_final_states=False,
    activation="silu",
    rmsnorm_weight=None,
    rmsnorm_eps=1e-6,
    outproj_weight=None,
    outproj_bias=None,
    headdim=None,
    ngroups=1,
    norm_before_gate=True,
):
    assert not norm_before_gate
    (rows, length, _), width = zxbcdt.shape, len(A) * headdim
    z, inner, dt = zxbcdt[..., :width], zxbcdt[..., width : -len(A)], zxbcdt[..., -len(A) :]
    inner = causal_conv1d_fn(inner.mT.contiguous(), conv1d_weight, conv1d_bias, activation=activation).mT
    x, (B, C) = (
        inner[..., :width].reshape(rows, length, -1, headdim),
        inner[..., width:].reshape(rows, length, 2, ngroups, -1).unbind(2),
    )
    y = mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, D, dt_bias=dt_bias, dt_softplus=True, dt_limit=dt_limit)
    gated = (y.flatten(2) * F.silu(z)).view(rows, length, ngroups, -1)
    normed = F.rms_norm(gated, gated.shape[-1:], eps=rmsnorm_eps).flatten(2) * rmsnorm_weight
    return F.linear(normed, outproj_weight, outproj_bias)
