"""What a loss reduces over the vocabulary is computed in one sweep, on split heads, and only where it is read."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import dscc
from examples import distillation, dpo, grpo
from tests.models import ragged, scored
from tests.models.ragged import LM, Masked, rows_of
from tests.models.scored import Distilling, per_token
from tests.passes.test_tokens import ODD, PAIRS, RIGHT, obstacles, sizes
from tests.support.harness import (
    assert_computes_alike,
    assert_same_runs,
    assert_same_tensors,
    assert_trains_alike,
    compiled,
    dense,
    lone_loss,
    lone_rank,
    noisy,
    run_program,
    sgd_config,
    train_compiled,
    train_original,
)

FOUR = rows_of("abcdefGH..", "klmNO.....", "abcdefIJKL", "klmPQRS...")
HAS_LABEL = (FOUR["labels"] != -100).long()
SAMPLES = {"sampled": -3 - FOUR["input_ids"] / 50, "advantages": torch.tensor([1.0, -0.5, -1.0, 0.5])}


def sweeps(program):
    """How often the code for training runs a fused head. It fails if logits are made in any other way."""
    assert "softmax" not in program.source and "logsumexp(" not in program.source
    return program.source.count("reduce_logits(")


@pytest.mark.parametrize("name", scored.SCORES)
def test_each_spelling_is_one_sweep_over_the_labelled_places(name):
    build = partial(LM, Masked, loss=per_token(scored.SCORES[name]))
    program = assert_computes_alike(build, [RIGHT, PAIRS, ODD])
    assert (sweeps(program), sizes(program, build, PAIRS), obstacles(program)) == (1, (13, 7), {})


@pytest.mark.parametrize("name", scored.NEED_THE_LOGITS)
def test_a_head_whose_logits_are_needed_stays_as_it_is(name):
    program = assert_computes_alike(partial(LM, Masked, loss=per_token(scored.NEED_THE_LOGITS[name])), [RIGHT])
    assert "reduce_logits" not in program.source


@pytest.mark.parametrize("loss", [scored.with_z_loss, scored.preference, scored.group_relative])
def test_objectives_skip_padding_and_share_their_prompts(loss):
    """The convolution is shown to be causal by a trial, although a preference loss mixes the rows."""
    build = partial(LM, ragged.Convolution, Masked, loss=loss)
    program = assert_computes_alike(build, [FOUR])
    assert (sweeps(program), sizes(program, build, FOUR)) == (1, (17, 12))


def test_a_head_that_is_given_flattened_tokens():
    build = partial(scored.Flattens, Masked)
    program = assert_computes_alike(build, [FOUR, ODD])
    assert (sweeps(program), sizes(program, build, FOUR), obstacles(program)) == (1, (17, 12), {})


def test_a_layer_that_mixes_the_rows_keeps_its_padding():
    build = partial(LM, partial(ragged.Mixes, lambda x: x + x.roll(1, 0)), Masked, loss=scored.preference)
    assert "may mix the rows" in obstacles(assert_computes_alike(build, [FOUR]))["padding"]


def paired(batch):
    return {key: torch.stack(x.chunk(2), 1) for key, x in batch.items()}


@pytest.mark.parametrize(
    ("model", "mixer", "loss"),
    [
        (scored.Pairs, Masked, scored.interleaved_preference),
        (scored.Pairs, ragged.Convolution, scored.with_z_loss),
        (scored.Concatenates, ragged.Capped, scored.preference),
    ],
)
def test_a_model_may_make_two_rows_of_each_pair(model, mixer, loss):
    build = partial(model, mixer, Masked, loss=loss)
    program = assert_computes_alike(build, [paired(FOUR), paired({key: x[1:3] for key, x in FOUR.items()})])
    assert sizes(program, build, paired(FOUR)) == (17, 12)
    assert obstacles(program).keys() == {"balance"}


def test_the_rows_of_a_pair_are_not_taken_to_stay_apart():
    build = partial(scored.Concatenates, partial(ragged.Mixes, scored.from_the_rejected), loss=scored.with_z_loss)
    longer_first = paired({key: x.roll(2, 0) for key, x in FOUR.items()})
    assert "not shown to be causal" in obstacles(assert_computes_alike(build, [longer_first]))["padding"]


@pytest.mark.parametrize(("loss", "expected"), [(scored.mean_of, (7, 6)), (lambda each, _: each.mean(), (11, 10))])
def test_a_head_that_is_given_the_last_places(loss, expected):
    """Without a mask, it runs on the five of each row that it is given."""
    completions = rows_of("defg", "hi..")
    prompts = rows_of("abc", "abc")["input_ids"]
    batch = {"prompts": prompts, "completions": completions["input_ids"], "mask": completions["attention_mask"]}
    build = partial(scored.Completes, Masked, loss=loss)
    assert sizes(assert_computes_alike(build, [batch]), build, batch) == expected


@pytest.mark.parametrize(
    ("loss", "teacher", "expected"),
    [
        (scored.forward_kl, "frozen", (13, 7)),
        (scored.forward_kl, "detached", (13, 7)),
        (scored.reverse_kl, "no_grad", (13, 7)),
        (scored.reverse_kl, "trained", (13, 7)),
        (scored.selected_kl, "trained", (13, 7)),
        (scored.symmetric_kl, "trained", (13, 7)),
        (scored.soft_labels, "frozen", (13, 7)),
        (scored.guarded_kl, "frozen", (13, 7)),
        (scored.batch_mean_kl, "frozen", None),
        (scored.offset_kl, "trained", None),
    ],
)
def test_a_divergence_between_two_heads_is_one_sweep(loss, teacher, expected):
    build = partial(Distilling, loss, teacher)
    program = assert_computes_alike(build, [RIGHT, PAIRS])
    assert sweeps(program) == 1
    assert expected is None or sizes(program, build, PAIRS) == expected


@pytest.mark.parametrize(
    ("model", "batch", "expected"),
    [
        (dpo.Preferences, paired({"input_ids": FOUR["input_ids"], "answer_mask": HAS_LABEL}), 2),
        (grpo.Grpo, {"input_ids": FOUR["input_ids"], "completion_mask": HAS_LABEL, **SAMPLES}, 2),
        (lambda name: distillation.Distillation(name, name), {key: FOUR[key] for key in ("input_ids", "labels")}, 1),
    ],
)
def test_the_examples_get_a_sweep_for_each_head_and_share_their_prompts(model, batch, expected, tmp_path):
    config = LlamaConfig(vocab_size=23, hidden_size=16, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    LlamaForCausalLM(config).save_pretrained(tmp_path)
    build = partial(model, str(tmp_path))
    program = assert_computes_alike(build, [batch])
    assert (sweeps(program), sizes(program, build, batch), program.notes) == (expected, (17, 12), ())


def test_one_head_may_choose_the_tokens_of_another():
    assert sweeps(assert_computes_alike(partial(Distilling, scored.teachers_choice), [RIGHT])) == 2


def test_an_index_outside_the_vocabulary_is_refused_before_the_step():
    build = partial(LM, Masked, loss=lambda logits, labels: scored.picked(logits.log_softmax(-1), labels).mean())
    module = lone_rank(compiled(build, "tp1", dense(FOUR)), build().state_dict())
    with pytest.raises(dscc.DsccError, match="index -100 in a gather's last dim, which has 23 entries"):
        lone_loss(module, FOUR)


@pytest.mark.parametrize(("name", "length"), [("log_softmax", "length"), ("take_along_dim", 10)])
def test_a_program_of_format_1_compiles_as_it_did(name, length):
    program = compiled(partial(LM, Masked, loss=per_token(scored.SCORES[name])), "tp1", FOUR)
    earlier = replace(program.manifest, recipe=replace(program.manifest.recipe, rewrites_graph=None))
    source = program.model.compile_again(earlier, FOUR, earlier.dtype).source
    assert "log_softmax" in source and "reduce_logits" not in source and "a gather's" not in source
    assert f'batch["labels"].shape == (rows, {length})' in source


def all_scores(logits, labels):
    return sum(per_token(score)(logits, labels) for name, score in scored.SCORES.items() if name != "padded") / 10


@pytest.mark.parametrize(
    ("build", "plan"),
    [
        (partial(LM, Masked, loss=all_scores), "tp2"),
        (partial(Distilling, scored.symmetric_kl, "trained"), "tp2pp2sp"),
        (partial(Distilling, scored.forward_kl, "detached"), "tp3"),
        (partial(Distilling, scored.padded_kl, "trained"), "tp2"),
    ],
)
def test_on_ranks(build, plan):
    program = assert_trains_alike(build, plan, [FOUR, {key: x.flip(0)[:, :8] for key, x in FOUR.items()}])
    assert sweeps(program) == 1 and "group=self.tp" in program.source and "tp.gather(" not in program.source


def keeping_no_logits(program, **options):
    with (
        mock.patch("dscc.runtime.ops.logits.chunk_rows", return_value=3),
        mock.patch("dscc.runtime.ops.logits.keeps_logits", return_value=False),
    ):
        return train_compiled(program, **options)


def test_backward_finds_a_frozen_head_under_zero3():
    """It computes both heads' logits again, in several chunks."""
    build = partial(Distilling, scored.forward_kl)
    model, batches = noisy(build), [FOUR, FOUR]
    start = {name: x.clone() for name, x in model.state_dict().items()}
    zero = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0, "stage3_max_live_parameters": 0}
    job = partial(keeping_no_logits, batches=batches, config=sgd_config(4, 1, zero_optimization=zero), weights=start)
    assert_same_runs(run_program(job, compiled(build, "dp2zero3", FOUR), build), train_original(model, batches), start)


class Reporting(LM):
    """It trains on a cross-entropy, unless it is given `targets`."""

    def forward(self, input_ids, attention_mask, labels=None, targets=None):
        logits = super().forward(input_ids, attention_mask, None)
        return ragged.shifted(logits, labels) if targets is None else scored.statistics(logits, targets)


def called(model, backward):
    """The results of a call with and without autograd. `backward` starts from one of them."""
    batch = {"input_ids": FOUR["input_ids"], "attention_mask": FOUR["attention_mask"], "targets": FOUR["labels"]}
    results = model(**batch)
    backward(results["log_probs"].sum(1).square().mean() / 50)
    with torch.no_grad():
        return {name: x.detach() for name, x in results.items()}, model(**batch)


def called_on_ranks(weights, program):
    engine = dscc.initialize(program, config=sgd_config(4, 4), weights=weights)
    engine.keep_gradients()
    results = called(engine, engine.backward)
    engine.step()
    batch = {"input_ids": FOUR["input_ids"], "attention_mask": FOUR["attention_mask"], "targets": FOUR["labels"]}
    return results, engine.full_gradients(), program.for_calls(batch, keep_logits=False).source


@pytest.mark.parametrize("plan", ["tp1", "tp2"])
def test_statistics_that_a_call_returns(plan):
    build = partial(Reporting, Masked, Masked, loss=scored.logits_alone)
    model = noisy(build)
    runs = run_program(partial(called_on_ranks, model.state_dict()), compiled(build, plan, FOUR), build)
    want = called(model, torch.Tensor.backward)
    for results, _, source in runs:
        torch.testing.assert_close(results, want)
        assert source.count("reduce_logits(") == 1 and "softmax" not in source and "tp.gather(" not in source
        assert "to_labelled(" in source and "inputs=[" in source and "wanted=" not in source
    assert_same_tensors(runs[0][1], {name: x.grad for name, x in model.named_parameters()}, "the gradient")
