"""The steps that change a model or how it runs: checkpoint, find, replace, fuse, kernels, rules and passes."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM

import dscc
from dscc.compiler.ir.ops import table
from tests.models.tiny import LM, MLP, VOCAB, WIDTH, Attention, build_model
from tests.support.harness import (
    assert_computes_alike,
    assert_same_runs,
    assert_same_tensors,
    assert_trains_alike,
    compiled,
    lone_loss,
    lone_rank,
    noisy,
    run_program,
    sgd_config,
    token_batches,
    tokens,
    train_compiled,
)


class Gated(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(WIDTH, 24), nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        return self.drop(self.down(self.drop(self.up(x) * F.silu(self.gate(x)))))


gated = partial(LM, mlp=Gated)
with_dropout = partial(LM, attention=Attention, mlp=partial(Gated, 0.5))


def swiglu(gate, up):
    return F.silu(gate) * up


def spelled_swiglu(gate, up):
    return gate * torch.sigmoid(gate) * up


def schedule_of(build):
    return dscc.create_schedule(build, example=tokens(2))


def saved_elements(program, weights):
    """How many elements a forward pass keeps for backward, besides the parameters."""
    module, sizes = lone_rank(program, weights), []

    def pack(tensor):
        sizes.append(0 if isinstance(tensor, nn.Parameter) else tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        lone_loss(module, tokens(8, 32))
    return sum(sizes)


def checkpoint_layers(sch):
    sch.checkpoint("layers.*")


def checkpoint_swiglu(sch):
    sch.checkpoint(sch.find(swiglu))


@pytest.mark.parametrize(("schedule", "share"), [(checkpoint_layers, 0.4), (checkpoint_swiglu, 0.95)])
def test_checkpoint_keeps_less_and_changes_nothing(schedule, share):
    weights = noisy(gated).state_dict()
    program = assert_computes_alike(gated, schedule=schedule)
    assert saved_elements(program, weights) < share * saved_elements(compiled(gated, "tp1"), weights)


def test_checkpoint_repeats_dropout_under_tp_and_pp():
    start = noisy(with_dropout).state_dict()
    job = partial(train_compiled, batches=token_batches(), config=sgd_config(), weights=start)
    programs = (compiled(with_dropout, "tp2pp2", schedule=steps) for steps in (None, checkpoint_layers))
    kept, recomputed = (run_program(job, program, with_dropout) for program in programs)
    assert_same_runs(recomputed, kept[0], start)


class ChecksItself(LM):
    def body(self, x):
        x = checkpoint(self.layers[0], x, use_reentrant=True)
        return checkpoint(lambda y: self.layers[1](y).tanh(), x, use_reentrant=False)


def test_the_models_own_checkpointing_is_kept():
    assert assert_computes_alike(ChecksItself).source.count(".recomputed(") == 2


def checkpointed_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB, **sizes))
    model.gradient_checkpointing_enable()
    return model


def test_transformers_checkpointing_flag_is_honoured():
    source = assert_computes_alike(checkpointed_llama).source
    assert all(f"self.model.layers[{number}].recomputed(" in source for number in range(3))


def test_checkpoint_refuses_to_update_a_buffer_twice():
    sch = schedule_of(partial(LM, mlp=lambda: nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(WIDTH), Unflatten())))
    with pytest.raises(dscc.DsccError, match="updates a buffer"):
        sch.checkpoint("layers.0")
    assert not sch.steps


class Unflatten(nn.Module):
    def forward(self, x):
        return x.mean(0)


def test_find_by_path_type_and_pattern():
    sch = schedule_of(gated)
    assert [match.module for match in sch.find("mlp.up")] == ["layers.0.mlp.up", "layers.1.mlp.up"]
    assert [match.module for match in sch["layers.1"].find(nn.LayerNorm)] == ["layers.1.norm"]
    found = sch.find(swiglu)  # The model multiplies in the other order.
    assert [match.module for match in found] == ["layers.0.mlp", "layers.1.mlp"]
    assert found[0].line.startswith("test_language.py:")


class Scaled(MLP):
    def forward(self, x):
        hidden = self.up(x)
        return self.down((hidden * 2).tanh() + hidden.softmax(-1))


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        (lambda x: (x * 2).tanh(), 2),
        (lambda x: (x * 3).tanh(), 0),
        (lambda x: x.softmax(-1), 2),
        (lambda x: x.softmax(1), 0),
        (lambda x, w, b: F.linear(x, w, b) * 2, 0),  # The product is also used outside the match.
    ],
)
def test_a_pattern_matches_its_constants_too(pattern, count):
    assert len(schedule_of(partial(LM, mlp=Scaled)).find(pattern)) == count


def test_a_subgraph_is_replaced_and_still_split():
    program = assert_trains_alike(gated, "tp2", schedule=lambda sch: sch.replace(sch.find(swiglu), spelled_swiglu))
    assert ".sigmoid()" in program.source
    assert "silu" not in program.source
    assert program.source.count("self.tp.sum(") == 2  # The embedding's, and one for both MLPs' class.


def test_a_replacement_of_another_shape_is_refused():
    sch = schedule_of(gated)
    with pytest.raises(dscc.DsccError, match="in place of"):
        sch.replace(sch.find(swiglu), lambda gate, up: gate.sum(-1))


@pytest.mark.parametrize("new", [nn.RMSNorm(WIDTH), lambda old: nn.RMSNorm(old.normalized_shape)])
def test_a_module_is_replaced_in_a_copy(new):
    model, batch = noisy(gated), tokens(4)
    sch = dscc.create_schedule(model, example=batch)
    sch.replace(sch["layers"].find(nn.LayerNorm), new)
    program = dscc.compile(sch, plan="tp1")
    assert all(isinstance(layer.norm, nn.LayerNorm) for layer in model.layers)

    module = lone_rank(program, program.model.weights(0))
    lone_loss(module, batch).backward()
    for layer in model.layers:
        layer.norm = nn.RMSNorm(WIDTH)
    model(**batch).backward()
    gradients = ({name: p.grad for name, p in named} for named in (module.held.items(), model.named_parameters()))
    assert_same_tensors(*gradients, "gradient")


def test_fuse_runs_a_subgraph_through_torch_compile():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    program = assert_computes_alike(gated, token_batches(3, (9, 14)), schedule=lambda sch: sch.fuse(sch.find(swiglu)))
    assert "self.compiled_0.compiled(" in program.source
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2  # One for training, one for evaluation.


calls = []


def like_sdpa(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    calls.append((query.shape[1], is_causal))
    return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale)


def like_flash(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    if q.requires_grad:  # The compiler tries it too.
        calls.append((q.shape[2], causal))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(
        q, k, v, None, dropout_p, causal, scale=softmax_scale, enable_gqa=True
    ).transpose(1, 2)


class Windowed(Attention):
    def masked(self, scores):
        places = torch.arange(scores.size(-1))
        return super().masked(scores).masked_fill(places[:, None] - places > 3, -torch.inf)


@pytest.mark.parametrize("kernel", [like_sdpa, like_flash])
def test_attention_runs_on_the_users_kernel(kernel):
    calls.clear()
    build = partial(LM, attention=partial(Attention, 4, 2))
    assert_computes_alike(build, schedule=lambda sch: sch.replace_attention(impl=kernel))
    assert set(calls) == {(4, True)}


def test_a_kernel_without_masks_gets_only_causal_batches():
    calls.clear()
    build, batches = partial(LM, depth=1, attention=Windowed), token_batches(3, (9, 4))
    program = assert_computes_alike(build, batches, schedule=lambda sch: sch.replace_attention(impl=like_flash))
    assert calls == [(4, True)]  # At length 4 the window hides nothing.
    assert any("takes no mask" in note for note in program.manifest.notes)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("attention", [partial(Attention, 4, 2), Windowed])
def test_attention_runs_on_flex(attention):
    build, batches = partial(LM, depth=1, attention=attention), token_batches(3, (9,))
    program = assert_computes_alike(build, batches, schedule=lambda sch: sch.replace_attention(impl="flex"))
    assert "kernel=flex" in program.source


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]  # On purpose not the derivative.


@torch.library.custom_op("dscc_tests::shift", mutates_args=())
def shift(x: torch.Tensor, by: torch.Tensor) -> torch.Tensor:
    return x + by


shift.register_fake(lambda x, by: torch.empty_like(x))
shift.register_autograd(lambda ctx, grad: (grad, grad.flatten(0, -2).sum(0)))


class OwnOps(MLP):
    def __init__(self):
        super().__init__()
        self.by = nn.Parameter(torch.zeros(24))

    def forward(self, x):
        return self.down(Cube.apply(shift(self.up(x), self.by)))


@pytest.fixture
def forgetting_rules(monkeypatch):
    monkeypatch.setattr(table, "_registered", dict(table._registered))
    monkeypatch.setattr(table, "_resolved", {})


def test_a_rule_lets_the_users_ops_run_on_shards(forgetting_rules):
    build = partial(LM, mlp=OwnOps)
    assert "self.tp.gather(" in compiled(build, "tp2").source
    dscc.register_rule(Cube, "... -> ...")
    dscc.register_rule(shift, "...h, h -> ...h")
    program = compiled(build, "tp2")
    assert "self.tp.gather(" not in program.source
    assert next(x for x in program.manifest.parameters if x.name == "layers.0.mlp.by").assignment.counts == (12, 12)


@pytest.mark.parametrize(("op", "equation"), [(Cube, "a b"), (swiglu, "... -> ...")])
def test_a_bad_rule_is_refused(op, equation):
    with pytest.raises(dscc.DsccError):
        dscc.register_rule(op, equation)


def gelu_to_relu(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.gelu.default):
        with graph.inserting_before(node):
            node.replace_all_uses_with(graph.call_function(torch.relu, node.args))


class ReluMLP(MLP):
    def forward(self, x):
        return self.down(self.up(x).relu())


def test_a_users_pass_changes_the_graph():
    weights, batch = noisy(LM).state_dict(), tokens(4)
    program = compiled(LM, "tp1", schedule=lambda sch: sch.add_pass(gelu_to_relu))
    changed = LM(mlp=ReluMLP)
    changed.load_state_dict(weights)
    torch.testing.assert_close(lone_loss(lone_rank(program, weights), batch), changed(**batch))


def to_rms_norm(old):
    return nn.RMSNorm(old.normalized_shape)


def test_a_printed_schedule_compiles_to_the_same_source():
    build = partial(LM, attention=Attention, mlp=Gated)
    sch = schedule_of(build)
    sch.replace(sch.find(nn.LayerNorm)[-1], to_rms_norm)
    sch["layers.0"].shard_col("gate", "up")
    sch.shard_row(sch.find("down"))
    sch.replace_attention("layers.1", impl=like_sdpa)
    sch.replace(sch.find(swiglu)[1], spelled_swiglu)
    sch.fuse(sch.find(swiglu))
    sch.checkpoint("attention")
    sch.add_pass(gelu_to_relu)
    sch.cut_pipeline("layers.0")
    pasted = schedule_of(build)
    exec(str(sch), globals() | {"sch": pasted})
    assert str(pasted) == str(sch)
    assert dscc.compile(pasted, plan="tp2pp2").source == dscc.compile(sch, plan="tp2pp2").source
    assert dscc.compile(sch, plan="tp2pp2").source != compiled(build, "tp2pp2").source


def test_steps_hold_for_a_batch_that_needs_new_code():
    program = compiled(build_model, "tp1", schedule=checkpoint_layers)
    other = program.covering({key: value.int() if key == "input_ids" else value for key, value in tokens(2).items()})
    assert ".recomputed(" in other.sources[other.manifest.training[-1].file]
    assert len(other.manifest.training) == 2
