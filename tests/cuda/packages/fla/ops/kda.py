from kernel_calls import launch

from fla.ops.gated_delta_rule import recur


def chunk_kda(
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
    launch("kda", v, q, k, g, beta)
    assert cu_seqlens is None and not output_final_state
    return recur(q, k, v, g, beta, scale, initial_state, use_qk_l2norm_in_kernel)[0], None
