"""What dscc hands to CUDA's fast kernels is what they take."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import dscc
from dscc.runtime.ops.attention.sdpa import scaled_dot_product_attention
from dscc.runtime.ops.matmul import add_matmul
from dscc.runtime.ops.portable import grouped_linear
from tests.models import routed
from tests.models.tiny import LM, Attention
from tests.support import harness
from tests.support.harness import compiled, noisy, run_program, run_ranks, sgd_config, share, tokens

pytestmark = pytest.mark.cuda

FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def attention_errors():
    """Of the results and the gradients, for each dtype, width and mask, with the kernel that stores all scores off."""
    errors, bias = {}, torch.randn(2, 7, 7, 4).permute(0, 3, 1, 2)
    masks = {"causal": {"is_causal": True}, "boolean": {"attn_mask": torch.ones(7, 7).tril().bool()}}
    for dtype in (torch.float32, torch.bfloat16):
        for widths in ((8, 8), (6, 6), (264, 264), (16, 8)):
            for name, mask in (masks | {"strided": {"attn_mask": bias.to(dtype)}}).items():
                shapes = (2, 4, 7, widths[0]), (2, 2, 7, widths[0]), (2, 2, 7, widths[1])
                host = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
                want = F.scaled_dot_product_attention(*host, **mask, enable_gqa=True)
                moved = {key: x.cuda() if torch.is_tensor(x) else x for key, x in mask.items()}
                with sdpa_kernel(FUSED):
                    got = scaled_dot_product_attention(*(x.cuda() for x in host), **moved, enable_gqa=True).cpu()
                sides = [
                    torch.cat([x.flatten() for x in (y, *torch.autograd.grad(y.square().sum(), host))])
                    for y in (got, want)
                ]
                errors[dtype, widths, name] = ((sides[0] - sides[1]).norm() / sides[1].norm()).item()
    return errors


def test_attention_gets_a_fused_kernel_for_every_dtype_width_and_mask():
    (errors,) = run_ranks(attention_errors, 1)
    assert {case: x for case, x in errors.items() if not x < (1e-5 if case[0] is torch.float32 else 2e-2)} == {}


def errors_in_other_dims():
    """For the sizes before the length of the query, of the key and the value, and of the mask."""
    errors = []
    for of_query, of_key, of_mask in (
        ((), (), ()),
        ((3,), (3,), (3,)),
        ((2, 3), (1, 1), (3,)),
        ((2, 3), (3,), (2, 1)),
        ((2, 3, 4), (2, 1, 4), (3, 1)),
    ):
        host = [torch.randn(*sizes, 7, 8) for sizes in (of_query, of_key, of_key)] + [torch.randn(*of_mask, 7, 7)]
        with sdpa_kernel(FUSED):
            got = scaled_dot_product_attention(*(x.cuda() for x in host)).cpu()
        want = F.scaled_dot_product_attention(*host)
        errors.append(got.shape != want.shape or (got - want).abs().max().item())
    return errors


def test_and_for_any_number_of_dims():
    assert max(run_ranks(errors_in_other_dims, 1)[0]) < 1e-5


def key_heads_kept(dtype):
    query, key = (torch.randn(1, heads, 8, 8, dtype=dtype, device="cuda", requires_grad=True) for heads in (4, 2))
    with torch.profiler.profile(record_shapes=True) as profile:
        scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True)
    return next(x.input_shapes[1][1] for x in profile.events() if x.name == "aten::scaled_dot_product_attention")


def test_keys_are_not_repeated_for_the_kernel_that_takes_groups():
    assert run_ranks(partial(key_heads_kept, torch.bfloat16), 1) == [2]


def traced_in_one_graph():
    """The shapes that the ops give, which choose their kernels by the device."""
    query, key = (torch.randn(1, heads, 8, 6, device="cuda") for heads in (4, 2))
    attention = torch.compile(scaled_dot_product_attention, backend="eager", fullgraph=True, dynamic=True)
    rows, weight = (torch.randn(sizes, dtype=torch.bfloat16, device="cuda") for sizes in ((5, 8), (2, 16, 8)))
    experts = torch.compile(grouped_linear, backend="eager", fullgraph=True, dynamic=True)
    ends = torch.tensor([2, 5], dtype=torch.int32, device="cuda")
    return attention(query, key, key, is_causal=True, enable_gqa=True).shape, experts(rows, weight, ends).shape


def test_choosing_a_kernel_does_not_end_a_graph_of_torch_compile():
    assert run_ranks(traced_in_one_graph, 1) == [((1, 4, 8, 6), (5, 16))]


def with_fused_kernels(job, program):
    with sdpa_kernel(FUSED):
        return job(program)


def test_causal_groups_train_in_fp32_without_storing_the_scores():
    build, batches = partial(LM, attention=partial(Attention, 4, 2)), harness.token_batches()
    model = noisy(build)
    start = {name: x.clone() for name, x in model.state_dict().items()}
    job = partial(harness.train_compiled, batches=batches, config=sgd_config(), weights=start)
    runs = run_program(partial(with_fused_kernels, job), compiled(build, "tp1"), build)
    harness.assert_same_runs(runs, harness.train_original(model, batches), start)


def after_an_odd_parameter():
    """Mixtral, whose experts lie 3 elements off in a flat buffer."""
    model = routed.mixtral(num_hidden_layers=1)
    embedding = model.model.embed_tokens
    embedding.gain = nn.Parameter(torch.ones(3))
    embedding.register_forward_hook(lambda module, _, x: x * module.gain.mean())
    return model


def bf16_step(weights, zero, program):
    engine = dscc.initialize(program, config=sgd_config(2, zero_optimization=zero), weights=weights)
    engine.train_batch(share(engine, tokens(2)))
    return engine.grad_norm, [x.data_ptr() % 16 for x in engine.deepspeed.module.parameters() if x.ndim == 3]


@pytest.mark.parametrize(
    "zero", [{"stage": 1}, {"stage": 2}, {"stage": 3}, {"stage": 1, "parameter_alignment": False}], ids=str
)
def test_stacked_experts_are_aligned_for_the_grouped_kernel(zero):
    model, program = noisy(after_an_odd_parameter), compiled(after_an_odd_parameter, "tp1", dtype="bf16")
    ((norm, offsets),) = run_program(partial(bf16_step, model.state_dict(), zero), program, after_an_odd_parameter)
    assert norm == pytest.approx(harness.train_original(model, [tokens(2)]).steps[0].norm, rel=5e-2)
    if zero["stage"] < 3:  # By default no copy is needed.
        assert any(offsets) == ("parameter_alignment" in zero)


def widened_error():
    left, right = torch.randn(2, 64, 64, dtype=torch.bfloat16, device="cuda")
    total = add_matmul(
        add_matmul(torch.full((64, 64), torch.nan, device="cuda"), left, right, overwrite=True), left, right
    )
    return (total.double() - 2 * left.double() @ right.double()).abs().max().item()


def test_a_16_bit_product_is_added_to_fp32_without_rounding_it_first():
    assert run_ranks(widened_error, 1)[0] < 1e-4
