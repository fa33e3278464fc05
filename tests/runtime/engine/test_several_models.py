"""A wrapper with a policy and a frozen reference: what the frozen one costs, and how a part is exported or sampled."""

import json
import re
from contextlib import nullcontext
from functools import partial

import peft
import pytest
import torch
import transformers
from torch import nn

import dscc
from dscc.commands.export import run as export
from dscc.runtime.measure.tensor_meter import TensorMeter
from dscc.runtime.spec.errors import DsccError, RunError
from tests.models import routed
from tests.models.tiny import LM, MLP, VOCAB, Attention
from tests.runtime.checkpoint.test_checkpoint import assert_equal_tensors
from tests.runtime.checkpoint.test_export import follow_instructions, from_pretrained, gpt2, tensors_in
from tests.support import harness
from tests.support.harness import compiled, run_program, run_ranks, sgd_config, share, tokens


class Pair(nn.Module):
    def __init__(self, policy, reference, *, no_grad=True):
        super().__init__()
        self.policy, self.reference, self.no_grad = policy, reference.requires_grad_(False), no_grad

    def forward(self, input_ids, labels):
        def log_probs(model):
            output = model(input_ids)
            logits = getattr(output, "logits", output)
            return logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1)

        with torch.no_grad() if self.no_grad else nullcontext():
            reference = log_probs(self.reference)
        return ((log_probs(self.policy) - reference - 1).square() * (labels >= 0)).sum() / (labels >= 0).sum()


def pair(depth=2, *, no_grad=True):
    """`depth` is the reference's."""
    return Pair(*(LM(layers, attention=Attention, mlp=MLP) for layers in (2, depth)), no_grad=no_grad)


def kept(program):
    """The peak bytes of what a step makes, and the elements of the optimizer's state."""
    adam = {"optimizer": {"type": "Adam", "params": {"lr": 0.01}}, "zero_optimization": {"reduce_bucket_size": 999}}
    engine = dscc.initialize(program, config=sgd_config(32, 8, **adam))
    batch = harness.dense(tokens(32, 32))
    engine.train_batch(share(engine, batch, 8))
    with TensorMeter() as meter:
        engine.train_batch(share(engine, batch, 8))
    states = engine._optimizer.state.values()
    return meter.peak, sum(state["exp_avg"].numel() for state in states)


def cut_in_the_policy(schedule):
    schedule.cut_pipeline("policy.layers.0")


@pytest.mark.parametrize(("plan", "no_grad"), [("dp2zero3", False), ("dp2zero2", True), ("pp2zero1", False)])
def test_a_frozen_model_keeps_no_activations_and_no_optimizer_state(plan, no_grad):
    def measured(depth):
        build, schedule = partial(pair, depth, no_grad=no_grad), cut_in_the_policy if "pp" in plan else None
        peaks, states = zip(*run_program(kept, compiled(build, plan, schedule=schedule), build), strict=True)
        return max(peaks), sum(states)

    (shallow_peak, shallow_state), (deep_peak, deep_state) = measured(1), measured(6)
    # The meter also sees the weights that are read. A single activation of each further layer would be twice as much.
    assert deep_peak - shallow_peak <= sum(x.nbytes for x in pair(6).reference.layers[1:].parameters())
    assert deep_state == shallow_state == pytest.approx(sum(x.numel() for x in pair().policy.parameters()), abs=32)


@pytest.mark.parametrize("no_grad", [True, False])
def test_a_cut_counts_a_frozen_layer_as_a_third_of_one_that_trains(no_grad):
    build = partial(even_pair, no_grad)
    assert compiled(build, "pp2", tuning={"disable": "inner-cuts"}).manifest.recipe.cuts == (("policy.layers.1", 0),)


def even_pair(no_grad):
    return Pair(LM(6), LM(6), no_grad=no_grad)


def test_a_pair_trains_alike():
    harness.assert_trains_alike(partial(pair, no_grad=False), "tp2pp2zero1")


def published_pair(folder, wrap=lambda policy: policy):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return Pair(wrap(load(folder / "student")), load(folder / "teacher"))


def with_adapter(policy):
    return peft.get_peft_model(policy, peft.LoraConfig(r=2, target_modules=["c_fc"], fan_in_fan_out=True))


@pytest.fixture
def published(tmp_path):
    for name, token in (("student", "a"), ("teacher", "b")):
        model = gpt2()
        model.generation_config = transformers.GenerationConfig(max_new_tokens=7)
        model.save_pretrained(tmp_path / name)
        transformers.GPT2Tokenizer(vocab={token: 0, "c": 1}, merges=[]).save_pretrained(tmp_path / name)
    return tmp_path


def train_and_export(folder, plan, wrap=lambda policy: policy, **options):
    """The state dict, and what a sampler has after the policy's weights were streamed to it."""
    program = dscc.compile(partial(published_pair, folder, wrap), plan=plan, example=tokens(2), **options)
    engine = dscc.initialize(program, config=sgd_config(gradient_clipping=0))
    for _ in range(2):
        engine.train_batch(share(engine, tokens()))
    engine.save_checkpoint(folder / "run")
    engine.export(folder / "policy", module="policy")
    engine.stream_weights(sampler := gpt2(), module="policy")
    return engine.full_state_dict(), sampler.state_dict()


def within(path, state):
    return {name.removeprefix(f"{path}."): x for name, x in state.items() if name.startswith(f"{path}.")}


def vocabulary_in(folder):
    return transformers.AutoTokenizer.from_pretrained(folder).get_vocab()


def test_each_part_exports_as_the_model_that_it_is(published, capsys):
    (state, sampled), _ = run_ranks(partial(train_and_export, published, "pp2"), 2)
    policy = from_pretrained(published / "policy")
    for got in (policy.state_dict(), sampled):
        assert_equal_tensors(got, within("policy", state))
    assert policy.generation_config.max_new_tokens == 7 and "a" in vocabulary_in(published / "policy")
    assert str(published) not in (published / "policy" / "config.json").read_text()

    export.run(published / "run", published / "reference", None, False, "reference")
    assert_equal_tensors(tensors_in(published / "reference"), tensors_in(published / "teacher"))
    export.run(published / "run", published / "whole", None, False)
    assert "--module policy or reference writes that part" in capsys.readouterr().out
    assert tensors_in(published / "whole").keys() == state.keys() and not (published / "whole" / "parts").exists()

    export.run(published / "run", published / "layer", None, False, "policy.transformer.h.1")
    layer = follow_instructions(published / "layer", model=published_pair(published))
    assert_equal_tensors(layer.state_dict(), within("policy.transformer.h.1", state))
    with pytest.raises(DsccError, match=r"Pair has no module 'polcy' with weights\n  the nearest names are policy"):
        export.run(published / "run", published / "none", None, False, "polcy")


@pytest.mark.parametrize(
    "options",
    [{"wrap": with_adapter}, {"lora": {"r": 2}}, {"lora": {"target_modules": ["c_fc"], "modules_to_save": ["ln_f"]}}],
    ids=["its own", "the option", "named targets"],
)
def test_a_part_exports_its_adapter(published, options):
    ((state, sampled),) = run_ranks(partial(train_and_export, published, "tp1", **options), 1)
    assert not [name for name in state if "reference" in name and "lora" in name]
    config = json.loads((published / "policy" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(published / "student")
    assert "a" in vocabulary_in(published / "policy")
    base = from_pretrained(published / "student")
    before = {name: x.clone() for name, x in base.state_dict().items()}
    want = peft.PeftModel.from_pretrained(base, published / "policy").merge_and_unload().state_dict()
    factors = [x for name, x in state.items() if "lora_B" in name]
    assert all(x.any() for x in factors) and sum(not torch.equal(want[n], before[n]) for n in want) >= len(factors)

    export.run(published / "run", published / "merged", None, True, "policy")
    for got in (from_pretrained(published / "merged").state_dict(), sampled):
        harness.assert_same_tensors(got, want, "weight", 1e-6)
    export.run(published / "run", published / "reference", None, False, "reference")
    assert_equal_tensors(tensors_in(published / "reference"), tensors_in(published / "teacher"))


def stream_everywhere(folder, build, program):
    """Odd ranks have a model. The last has a function instead, and the others no sampler."""
    engine = dscc.initialize(program, config=sgd_config())
    engine.train_batch(share(engine, tokens()))
    engine.export(folder)
    model, published, is_last = build().to(engine.device), {}, engine.rank == program.plan.world - 1
    engine.stream_weights(published.update if is_last else model if engine.rank % 2 == 0 else None)
    assert all(x.device.type == engine.device.type for x in published.values())
    with TensorMeter() as meter:
        for parameter in engine.deepspeed.parameters():
            parameter.detach()  # It counts whatever is viewed.
        held = meter.peak
        engine.stream_weights(lambda weights: [None for _ in weights], dtype="bf16")
    states = ({name: x.cpu() for name, x in tensors.items()} for tensors in (model.state_dict(), published))
    return engine.full_state_dict(), *states, meter.peak - held


def deep_gpt2():
    sizes = {"vocab_size": VOCAB, "n_embd": 16, "n_layer": 8, "n_head": 4, "n_positions": 16}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def assert_streams(folder, build, plan):
    results = run_program(partial(stream_everywhere, folder, build), compiled(build, plan), build)
    state = results[0][0]
    for _, sampled, _, _ in results[:-1:2]:
        assert_equal_tensors(sampled, state)
    assert_equal_tensors(results[-1][2], tensors_in(folder))
    assert max(peak for *_, peak in results) <= 4 * max(x.nbytes for x in state.values())


@pytest.mark.parametrize(
    ("build", "plan"),
    [(deep_gpt2, "tp2pp2"), (deep_gpt2, "tp2cp2zero3"), (routed.mixtral, "dp4ep2")],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_samplers_get_the_weights_a_tensor_at_a_time(tmp_path, build, plan):
    assert_streams(tmp_path, build, plan)


def bad_samplers(program):
    engine = dscc.initialize(program, config=sgd_config())

    def failing(weights):
        next(weights)
        raise ValueError("no room")

    def on_meta():
        return LM(tied=False).to("meta")

    def tied():
        model = LM()
        model.head.weight = model.embed.weight
        return model

    refusals = [
        (lambda: failing, RunError, "on rank 1: ValueError: no room"),
        (lambda: next, DsccError, "the sampler returned before it took"),
        (lambda: None, DsccError, "no rank has given stream_weights a sampler"),
        (lambda: "vllm", DsccError, "and not a str"),
        (lambda: LM(1), DsccError, "it has no place for layers.1."),
        (lambda: LM(vocab=5), DsccError, "embed.weight has shape (23, 16), and (5, 16) in the sampler"),
        (on_meta, DsccError, "the sampler has no memory for"),
        (tied, DsccError, "the sampler ties embed.weight to head.weight"),
    ]
    for make, kind, message in refusals:
        with pytest.raises(kind, match=re.escape(message)):
            engine.stream_weights(make() if engine.rank else None)
    return engine.train_batch(share(engine, tokens())).item()


def test_a_bad_sampler_fails_on_every_rank_and_leaves_the_engine_usable():
    first, second = run_program(bad_samplers, compiled(LM, "tp2"), LM)
    assert first == second > 0
