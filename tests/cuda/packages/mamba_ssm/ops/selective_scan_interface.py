import torch
from causal_conv1d import causal_conv1d_fn
from kernel_calls import launch
from torch.nn import functional as F


def selective_scan_fn(
    u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, return_last_state=False
):
    launch("selective scan", u, delta, A, B, C, D, z, delta_bias)
    assert delta_softplus and not return_last_state
    delta, state, results = F.softplus(delta + delta_bias[:, None]), 0, []
    for t in range(u.size(2)):
        state = state * (delta[..., t, None] * A).exp() + (delta * u)[..., t, None] * B[:, None, :, t]
        results.append((state * C[:, None, :, t]).sum(2))
    return (torch.stack(results, 2) + u * D[:, None]) * F.silu(z)


def mamba_inner_fn(
    xz,
    conv1d_weight,
    conv1d_bias,
    x_proj_weight,
    delta_proj_weight,
    out_proj_weight,
    out_proj_bias,
    A,
    B=None,
    C=None,
    D=None,
    delta_bias=None,
    B_proj_bias=None,
    C_proj_bias=None,
    delta_softplus=True,
):
    x, z = xz.contiguous().chunk(2, 1)
    x, rank, states = (
        causal_conv1d_fn(x, conv1d_weight[:, 0], conv1d_bias, activation="silu"),
        delta_proj_weight.size(1),
        A.size(1),
    )
    made = x_proj_weight @ x
    delta, B, C = delta_proj_weight @ made[:, :rank], made[:, rank : rank + states], made[:, -states:]
    y = selective_scan_fn(x, delta, A, B, C, D, z, delta_bias, delta_softplus)
    return F.linear(y.mT, out_proj_weight, out_proj_bias)
