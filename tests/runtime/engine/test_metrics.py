"""The scalars that are returned beside the loss are the original's on the whole batch."""

import json
import math
from collections import namedtuple
from functools import partial
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional as F

import dscc
from dscc.compiler.capture.calling import loss_and_metrics
from dscc.runtime.spec.errors import DsccError
from tests.commands import test_cli as cli
from tests.commands.test_cli import dscc as command  # noqa: F401
from tests.models import routed
from tests.models.tiny import LM, MLP, Attention, Logits
from tests.support.harness import RATE, compiled, noisy, run_program, sgd_config, share, token_batches, tokens

logits_alone = partial(Logits, attention=Attention, mlp=MLP)


def many_metrics(logits, batch):
    labels = batch["labels"]
    labelled = labels != -100
    entropy = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    z = (logits.logsumexp(-1).square() * labelled).sum() / labelled.sum()
    scores = (logits[..., 0] * labelled).sum(1)
    with torch.no_grad():
        hits, is_sure = logits.argmax(-1) == labels, logits.amax(-1) > 1
    return {
        "loss": entropy + 0.01 * z,
        "parts": {"entropy": entropy.detach(), "z": z},
        "perplexity": entropy.exp(),
        "accuracy": hits[labelled].float().mean(),
        "errors": 1 - hits.sum() / labelled.sum(),
        "precision": (hits & is_sure).sum() / is_sure.sum().clamp(min=1),
        "sure_scores": logits[..., 0][is_sure].mean(),
        "labels": labelled.sum(),
        "margin": scores.mean(),
        "spread": scores.std(),
        "largest": logits.max(),
        "least": scores.min(),
        "any": (scores > 0).any(),
        "all": (scores > 0).all(),
        "by_class": logits.mean((0, 1))[3],
        "of_nothing": scores[labels[:, 0] == 99].mean(),
        "beta": 0.25,
    }


def original_metrics(model, batches, loss):
    """Of each step, and then of the first batch in evaluation."""
    optimizer, found = torch.optim.SGD(model.parameters(), lr=RATE), []
    for batch in batches:
        optimizer.zero_grad()
        value, metrics = loss_and_metrics(model, batch, loss)
        found.append({name: float(x.detach()) for name, x in metrics.items()})
        value.backward()
        optimizer.step()
    with torch.no_grad():
        metrics = loss_and_metrics(model.eval(), batches[0], loss)[1]
    return [*found, {name: float(x) for name, x in metrics.items()}]


def engines_metrics(program, *, batches, weights, micro_rows):
    rows = len(batches[0]["input_ids"])
    engine = dscc.initialize(program, config=sgd_config(rows, micro_rows, gradient_clipping=0), weights=weights)
    found = []
    assert engine.metrics == {}
    for batch in batches:
        engine.train_batch(share(engine, batch, micro_rows))
        found.append(engine.metrics)
    # The first dp rank evaluates all rows. Under ZeRO-3 the others run fillers, which must count for nothing.
    parts = [{key: x[start : start + 3] for key, x in batches[0].items()} for start in range(0, rows, 3)]
    engine.eval_batch([] if engine.dp_rank else parts)
    return [*found, engine.metrics]


def assert_reports_alike(build, plan, loss=None, batches=None, micro_rows=2):
    model, batches = noisy(build), batches or token_batches(lengths=(9, 14))
    program = compiled(build, plan, {key: x[:2] for key, x in batches[0].items()}, loss=loss)
    job = partial(engines_metrics, batches=batches, weights=model.state_dict(), micro_rows=micro_rows)
    runs = run_program(job, program, build)
    want = original_metrics(model, batches, loss)
    assert all(want)
    for run in runs:
        assert run == [pytest.approx(metrics, rel=2e-4, nan_ok=True) for metrics in want]
    return program, want


@pytest.mark.parametrize("plan", ["dp2zero3", "tp2pp2sp", "cp2"])
def test_metrics_are_those_of_the_whole_batch(plan):
    program, want = assert_reports_alike(logits_alone, plan, many_metrics)
    assert not [note for note in program.notes if "micro-batch" in note]
    assert math.isnan(want[0]["of_nothing"]) and "parts/z" in want[0]


Result = namedtuple("Result", ["loss", "logits", "entropy", "first_layer", "scale"])


class Reporting(LM):
    """It measures a value of the first stage, and one of its weights."""

    def __init__(self):
        super().__init__(attention=Attention, mlp=MLP)
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, input_ids, labels):
        labelled, first = labels != -100, self.layers[0](self.embed(input_ids))
        size = (first.square().mean(-1) * labelled).sum() / labelled.sum()
        logits = self.head(self.norm(self.layers[1](first)) * self.scale)
        entropy = self.loss(logits, labels)
        return Result(2 * entropy, logits, entropy, size, self.scale.exp())


def test_what_forward_returns_leaves_the_fused_head_and_the_lists_of_tokens():
    program, _ = assert_reports_alike(Reporting, "pp2dp2")
    assert program.source.count("linear_cross_entropy(") == 1
    assert "to_tokens(" in program.source and not program.manifest.training[0].obstacles.get("padding")


def with_accuracies(logits, batch):
    labels = batch["labels"]
    labelled, guesses = labels != -100, logits.argmax(-1)
    return {
        "loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
        "unmasked": (guesses == labels).sum() / labelled.sum(),
        "odd": ((guesses % 2 == 1) & labelled).sum() / labelled.sum(),
        "picked": (guesses[labelled] < labels[labelled]).float().mean(),
    }


def test_accuracies_need_neither_the_logits_nor_the_padding():
    program, want = assert_reports_alike(logits_alone, "tp2", with_accuracies)
    assert program.source.count("self.head.weight") == 1 and "all_gather" not in program.source
    assert not program.manifest.training[0].obstacles and want[0]["unmasked"] > 0


def test_the_scalars_of_transformers_outputs_cost_nothing():
    def own_loss(output, batch):
        return output.loss

    build = partial(routed.mixtral, output_router_logits=True)
    reporting, silent = (compiled(build, "tp1", loss=loss) for loss in (None, own_loss))
    with_them, without = reporting.manifest.training[0], silent.manifest.training[0]
    assert list(with_them.metrics) == ["aux_loss"] and not without.metrics
    assert (with_them.totals, with_them.obstacles, reporting.notes) == (without.totals, without.obstacles, silent.notes)
    assert reporting.flops(tokens()) == silent.flops(tokens())


def pooling(logits, batch):
    scores = logits[..., 0].sum(1)
    loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
    return {"loss": loss, "median": scores.median(), "deviation": (scores - scores.mean()).abs().mean()}


def test_a_metric_that_pools_rows_is_a_noted_mean_and_leaves_the_loss_exact():
    model, (batch,) = noisy(logits_alone), token_batches(lengths=(9,))
    program = compiled(logits_alone, "tp1", loss=pooling)
    assert not program.manifest.training[0].pools
    assert [note.split()[2] for note in program.notes if "each micro-batch" in note] == ["median", "deviation"]
    job = partial(engines_metrics, batches=[batch], weights=model.state_dict(), micro_rows=4)
    ((got, _),) = run_program(job, program, logits_alone)
    parts = zip(batch["input_ids"].chunk(2), batch["labels"].chunk(2), strict=True)
    halves = [pooling(model(ids), {"labels": labels}) for ids, labels in parts]
    assert got == pytest.approx({name: (halves[0][name] + halves[1][name]).item() / 2 for name in got}, rel=1e-4)
    assert len(got) == 2


def test_a_saved_program_has_its_formulas(tmp_path):
    program = compiled(logits_alone, "tp1", loss=many_metrics)
    program.save(tmp_path)
    assert dscc.load(tmp_path).manifest.training[0].metrics == program.manifest.training[0].metrics != {}


def test_an_entry_of_the_loss_that_is_no_scalar_is_refused():
    def by_row(logits, batch):
        return {"loss": logits.mean(), "margins": logits.mean((1, 2))}

    with pytest.raises(DsccError, match="returns 'margins' beside the loss, and that is no scalar"):
        compiled(logits_alone, "tp1", loss=by_row)


WITH_METRICS = """
class Measured(LM):
    def loss(self, logits, labels):
        value = super().loss(logits, labels)
        return {"loss": value, "perplexity": value.exp(), "lr": torch.ones_like(labels).sum()}


def build_model():
    return Measured(1, 256)
"""


@pytest.mark.usefixtures("ranks")
def test_a_run_logs_and_tracks_them(command):  # noqa: F811
    Path("text.txt").write_text(" ".join(map(str, range(400))))
    model = cli.variation(cli.TINY, WITH_METRICS)
    data = "--data", "text.txt", "--eval-data", "text.txt", "--tokenizer", "bytes"
    command("train", model, "--plan", "dp2", *cli.SHORT, *data, "--out", "run", "--report-to", "tensorboard")
    steps = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [step["perplexity"] for step in steps] == pytest.approx([math.exp(step["loss"]) for step in steps], 1e-5)
    assert steps[-1]["eval_perplexity"] == pytest.approx(math.exp(steps[-1]["eval_loss"]), 1e-5)
    assert (steps[0]["lr"], steps[0]["model_lr"]) == (0.01, 8 * 8)
    tracked = EventAccumulator("run/tensorboard").Reload().Scalars("dscc/perplexity")
    assert [x.value for x in tracked] == pytest.approx([step["perplexity"] for step in steps])
