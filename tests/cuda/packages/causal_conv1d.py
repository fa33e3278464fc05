from kernel_calls import launch
from torch.nn import functional as F


def causal_conv1d_fn(
    x,
    weight,
    bias=None,
    seq_idx=None,
    initial_states=None,
    return_final_states=False,
    final_states_out=None,
    activation=None,
):
    launch("convolution", x, weight, bias)
    assert (seq_idx, initial_states, return_final_states) == (None, None, False)
    assert x.stride(2) == 1 or x.size(1) % 8 == 0
    width, length = weight.size(1), x.size(2)
    padded = F.pad(x, (width - 1, 0))
    y = sum(padded[..., tap : tap + length] * weight[:, tap, None] for tap in range(width))
    y = y if bias is None else y + bias[:, None]
    return F.silu(y) if activation else y
