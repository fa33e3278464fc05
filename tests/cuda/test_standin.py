"""The stand-in catches the mistakes that it is there for, or the tests on it would show nothing."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.support.cuda_standin import host_syncs
from tests.support.harness import run_ranks

pytestmark = pytest.mark.cuda


def make_mistakes():
    dist.init_process_group("nccl")
    on_device, on_host = torch.ones(2, device="cuda"), torch.ones(2)
    with pytest.raises(RuntimeError, match="on the same device"):
        on_device + on_host
    with pytest.raises(RuntimeError, match="associated with device type cpu"):
        dist.all_reduce(on_host)
    with pytest.raises(TypeError, match="to numpy"):
        on_device.numpy()
    return (on_device + on_device).tolist()


def test_cpu_tensors_are_refused_where_cuda_refuses_them():
    assert run_ranks(make_mistakes, 1) == [[2.0, 2.0]]


def wait_in_each_way():
    before, x = host_syncs(), torch.ones(2).to("cuda")
    torch.ones(2).to("cuda", non_blocking=True)
    x.tolist(), x[0].item(), x.nonzero(), torch.cuda.synchronize()
    return host_syncs() - before


def test_each_wait_for_the_device_is_counted(standin):
    assert run_ranks(wait_in_each_way, 1) == [{"to device": 1, "to host": 1, "item": 1, "nonzero": 1, "synchronize": 1}]


def flash(query, key, value, query_bounds=(0, 3, 5), most_keys=6, **options):
    """Two segments: 3 queries on 3 keys, and 2 on 6."""
    bounds = [torch.tensor(x, dtype=torch.int32, device="cuda") for x in (query_bounds, (0, 3, 9))]
    return torch.ops.aten._flash_attention_forward(query, key, value, *bounds, 3, most_keys, 0, True, False, **options)[
        0
    ]


def flash_inputs():
    torch.manual_seed(0)
    return [torch.randn(*sizes, 8).half().requires_grad_() for sizes in ((5, 4), (9, 2), (9, 2))]


def use_the_flash_kernel():
    tensors = flash_inputs()
    query, key, value = (x.cuda() for x in tensors)
    own_key, keys = torch.tensor([[0], [1], [2], [7], [8]]), torch.arange(9)
    mask = (own_key - 2 <= keys) & (keys <= own_key)
    want = F.scaled_dot_product_attention(*(x.float().transpose(0, 1) for x in tensors), mask, enable_gqa=True)
    sides = flash(query, key, value, window_size_left=2).cpu().float(), want.transpose(0, 1)
    got, expected = ([x, *torch.autograd.grad(x.sin().sum(), tensors)] for x in sides)
    torch.testing.assert_close(got, expected, atol=5e-3, rtol=5e-3)


def misuse_the_flash_kernel():
    query, key, value = (x.cuda() for x in flash_inputs())
    mistakes = {
        "fp16 and bf16": lambda: flash(query.float(), key.float(), value.float()),
        "multiple of 8": lambda: flash(query[..., :4], key[..., :4], value[..., :4]),
        "must divide": lambda: flash(query[:, :3], key, value),
        "contiguous last": lambda: flash(query.mT.contiguous().mT, key, value),
        "misaligned": lambda: flash(F.pad(query, (1, 0))[..., 1:], key, value),
        "cover the tokens": lambda: flash(query, key, value, query_bounds=(0, 3, 4)),
        "max_seqlen": lambda: flash(query, key, value, most_keys=5),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(RuntimeError, match=message):
            mistake()


def test_the_flash_kernel_aligns_the_last_query_with_the_last_key():
    run_ranks(use_the_flash_kernel, 1)


def test_the_flash_kernel_refuses_what_the_real_one_cannot_take(standin):
    run_ranks(misuse_the_flash_kernel, 1)
