import torch
from kernel_calls import launch


def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
    **kwargs,
):
    launch("delta rule", v, q, k, g, beta)
    assert cu_seqlens is None
    y, state = recur(q, k, v, g[..., None], beta, scale, initial_state, use_qk_l2norm_in_kernel)
    return y, state if output_final_state else None


def recur(q, k, v, decay, beta, scale, state, normalise):
    if normalise:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.size(2) // x.size(2), dim=2) for x in (q, k))
    state, results = v.new_zeros(len(v), v.size(2), k.size(3), v.size(3)) if state is None else state, []
    for t in range(v.size(1)):
        state = state * decay[:, t, :, :, None].exp()
        change = beta[:, t, :, None] * (v[:, t] - (k[:, t, :, :, None] * state).sum(2))
        state = state + k[:, t, :, :, None] * change[:, :, None]
        results.append((q[:, t, :, :, None] * state).sum(2))
    return torch.stack(results, 1) * (scale or k.size(3) ** -0.5), state
