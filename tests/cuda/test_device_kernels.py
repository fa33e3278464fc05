"""Other packages' CUDA kernels are used where they are installed, and split by heads or channels."""

import copy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import dscc
from dscc.compiler.capture.calling import loss_of
from tests.cuda.comparing import assert_same_steps, engine_step, lone_step, original_step
from tests.models.on_device import Model
from tests.support.harness import VOCAB, assert_close, noisy, run_ranks, sgd_config, tokens

pytestmark = pytest.mark.cuda
BATCH = tokens(2, 6)

MAMBA2 = {"num_heads": 4, "head_dim": 8, "chunk_size": 4}
ATTENTION = {"intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
MODELS = {
    "mamba": ("MambaForCausalLM", {"state_size": 4, "time_step_rank": 3}, "selective scan", 1),
    "mamba2": ("Mamba2ForCausalLM", MAMBA2 | {"n_groups": 1, "state_size": 4}, "chunk scan", 2),
    "mamba2 in groups": ("Mamba2ForCausalLM", MAMBA2 | {"n_groups": 2, "state_size": 2}, "chunk scan", 2),
    "qwen3.5": ("Qwen3_5ForCausalLM", ATTENTION | DELTA | {"layer_types": ["linear_attention"]}, "delta rule", 2),
}
"""The class, its config, its kernel, and the dim that tp splits of that kernel's first tensor."""


def build(name):
    import transformers

    kind = getattr(transformers, MODELS[name][0])
    return kind(kind.config_class(vocab_size=VOCAB, hidden_size=16, num_hidden_layers=1, **MODELS[name][1]))


def install_packages():
    """Before transformers imports a model's file, which is when it looks for them."""
    sys.path.insert(0, str(Path(__file__).with_name("packages")))
    import kernel_calls

    return kernel_calls.SHAPES


def with_their_calls(run, shapes):
    shapes.clear()
    return run(), {kernel: list(calls) for kernel, calls in shapes.items()}


def evaluations(program, model):
    """transformers calls other kernels in evaluation than in training."""
    engine = dscc.initialize(program, config=sgd_config(2), weights=model.state_dict())
    want = loss_of(copy.deepcopy(model).cuda().eval(), {key: x.cuda() for key, x in BATCH.items()}, None)
    return engine.eval_batch([BATCH]).item(), want.item()


def each_model(plan):
    shapes, results = install_packages(), {}
    for name in MODELS:
        model = noisy(partial(build, name))
        program, step = dscc.compile(model, plan=plan, example=BATCH), lone_step if plan == "tp1" else engine_step
        sides = partial(step, program, model, BATCH), partial(original_step, model, BATCH)
        assert_close(*evaluations(program, model), f"{name}: evaluation loss", 2e-5)
        results[name] = program.notes, *(with_their_calls(side, shapes) for side in sides)
    return results


@pytest.mark.parametrize("tp", [1, 2])
def test_each_rank_runs_the_kernels_on_its_own_heads(tp):
    for name, (notes, (got, called), (want, whole)) in run_ranks(partial(each_model, f"tp{tp}"), tp)[0].items():
        *_, kernel, dim = MODELS[name]
        assert_same_steps(got, want)
        assert "own code" not in str(notes) and called.keys() == whole.keys() == {kernel, "convolution"}, name
        assert [shape[dim] * tp for shape in called[kernel]] == [shape[dim] for shape in whole[kernel]], name
        assert tp == 1 or called["convolution"][0][1] < whole["convolution"][0][1], name


def build_model():
    return build("mamba")


def from_folders(root):
    shapes, got, wanted = install_packages(), [], []
    for folder, name in (("builder", "mamba"), ("object", "mamba2")):
        model = noisy(partial(build, name))
        got.append(with_their_calls(partial(lone_step, dscc.load(root / folder), model, BATCH), shapes))
        wanted.append(original_step(model, BATCH))
    return got, wanted


def test_a_program_from_a_machine_without_them_takes_them_if_it_can_be_compiled_again(tmp_path):
    for name, model in (("builder", build_model), ("object", build("mamba2"))):
        program = dscc.compile(model, plan="tp1", example=BATCH)
        assert program.manifest.device.spared == ("causal_conv1d", "mamba_ssm")
        program.save(tmp_path / name)
    for (got, called), want, uses in zip(*run_ranks(partial(from_folders, tmp_path), 1)[0], (True, False), strict=True):
        assert_same_steps(got, want)
        assert bool(called) == uses


def by_kimis_rule(layer, x):
    from fla.ops.kda import chunk_kda

    q, k, v, g = layer.up(x).unflatten(2, (2, 4, 4)).unbind(3)
    y, _ = chunk_kda(q, k, v, -g.sigmoid(), q.sum(3).sigmoid(), use_qk_l2norm_in_kernel=True)
    return layer.down(y.repeat(1, 1, 1, 4).flatten(2))


def with_fewer_keys(layer, x):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    parts = layer.up(x).unflatten(2, (2, 16))
    q, k, v, g, beta = parts.split([2, 2, 8, 2, 2], dim=3)
    v, g, beta = v.reshape(*x.shape[:2], 4, 4), g.flatten(2), beta.flatten(2)
    y, _ = chunk_gated_delta_rule(q, k, v, -g.sigmoid(), beta.sigmoid(), use_qk_l2norm_in_kernel=True)
    return layer.down(y.repeat(1, 1, 1, 2).flatten(2))


def with_a_state(layer, x):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q = layer.norm(x).unflatten(2, (4, 4))
    gate, start = q.sum(3).sigmoid(), q.new_ones(len(q), 4, 4, 4)
    return layer.mlp(chunk_gated_delta_rule(q, q / 4, q, -gate, gate, initial_state=start)[0].flatten(2))


def with_an_unknown_kernel(layer, x):
    from kernel_calls import launch

    if x.is_cuda:
        launch("unknown", x)
        x = x.flip(2)
    return layer.mlp(layer.norm(x))


def writing_to_memory(layer, x):
    """As a Triton kernel does, which a trace would not see."""
    import ctypes

    copy = torch.zeros_like(x)
    ctypes.memmove(copy.data_ptr(), (source := x.contiguous()).data_ptr(), source.nbytes)
    return layer.mlp(layer.norm(x + copy))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        from kernel_calls import launch

        launch("unknown", x)
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def with_a_function(layer, x):
    return layer.mlp(Doubled.apply(x))


def each_way(ways, plan):
    shapes, results = install_packages(), []
    import fla.ops.kda  # noqa: F401

    for way in ways:
        model = noisy(partial(Model, way))
        program = dscc.compile(model, plan=plan, example=BATCH)
        got, called = with_their_calls(partial(engine_step, program, model, BATCH), shapes)
        if torch.distributed.get_rank() == 0:
            assert_same_steps(got, original_step(model, BATCH))
        results.append((program.notes, called))
    return results


def test_a_model_of_the_users_own_has_them_split_too():
    kimi, grouped = run_ranks(partial(each_way, [by_kimis_rule, with_fewer_keys], "tp2"), 2)[0]
    assert kimi == ((), {"kda": [(2, 6, 1, 4)] * 3})
    assert grouped == ((), {"delta rule": [(2, 6, 2, 4)] * 3})


def test_an_unknown_kernel_or_option_runs_as_the_models_own_code(standin):
    ways = [with_a_function, with_a_state, with_an_unknown_kernel, writing_to_memory]
    function, *modules = (notes[0] for notes, _ in run_ranks(partial(each_way, ways, "tp1"), 1)[0])
    assert "Doubled stays one op" in function and all("Layer runs its own code" in note for note in modules)
