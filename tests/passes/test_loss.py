"""The loss of a step is that of the whole global batch, however it is cut into micro-batches and shards."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import dscc
from dscc.runtime.rank.micro_batch import MicroBatch
from tests.models.tiny import LM, VOCAB, Logits
from tests.support.harness import (
    assert_close,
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


def cross_entropy(logits, batch, **options):
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), **options)


def each_token(logits, batch):
    return F.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")


def summed(logits, batch):
    return cross_entropy(logits, batch, reduction="sum")


def with_every_option(logits, batch):
    labels, weights = batch["labels"].clamp(min=-1), torch.linspace(0.5, 2, VOCAB, device=logits.device)
    return cross_entropy(
        3 * torch.tanh(logits / 2), {"labels": labels}, weight=weights, label_smoothing=0.2, ignore_index=-1
    )


def shifted(logits, batch):
    return cross_entropy(logits[:, :-1].float(), {"labels": batch["labels"][:, 1:]})


def from_log_probabilities(logits, batch):
    return F.nll_loss(logits.log_softmax(-1).flatten(0, 1), batch["labels"].flatten())


def masked(logits, batch):
    mask = batch["labels"] >= 0
    return (each_token(logits, batch) * mask).sum() / mask.sum().clamp(min=1)


def weighted_by_token(logits, batch):
    weights = batch["input_ids"].float() + 1
    return (each_token(logits, batch) * weights).sum() / (weights.sum() + 1e-6)


def selected(logits, batch):
    mask = batch["labels"] >= 0
    return F.cross_entropy(logits[mask], batch["labels"][mask])


def mean_of_the_selected(logits, batch):
    return each_token(logits, batch)[batch["labels"] >= 0].mean()


def mean_of_each_rows_mean(logits, batch):
    return (each_token(logits, batch).sum(1) / (batch["labels"] >= 0).sum(1)).mean()


def over_the_rows(logits, batch):
    return summed(logits, batch) / logits.size(0)


def over_the_len(logits, batch):
    return summed(logits, batch) / len(logits)


def over_the_elements(logits, batch):
    return summed(logits, batch) / batch["labels"].numel()


def over_the_share_of_labels(logits, batch):
    return each_token(logits, batch).mean() / (batch["labels"] >= 0).float().mean()


def over_counts_taken_in_two_steps(logits, batch):
    return each_token(logits, batch).sum(0).sum() / (batch["labels"] >= 0).sum(0).sum()


def over_the_elements_and_a_little(logits, batch):
    return summed(logits, batch) / (batch["labels"].numel() + 1e-8)


def over_at_least_one(logits, batch):
    return summed(logits, batch) / max(batch["labels"].numel() - 1, 1)


def over_a_tensor_of_the_elements(logits, batch):
    return summed(logits, batch) / torch.tensor(batch["labels"].numel())


def with_a_ranks_tokens_banned(logits, batch):
    banned = torch.zeros(VOCAB).masked_fill(torch.arange(VOCAB) > 9, -torch.inf)
    return cross_entropy(logits + banned, batch | {"labels": batch["labels"].clamp(max=9)})


def weighted_by_frequency(logits, batch):
    return cross_entropy(logits, batch, weight=1 / (1 + F.one_hot(batch["input_ids"], VOCAB).sum((0, 1))))


def squared_error(logits, batch):
    return F.mse_loss(logits[..., 0], batch["input_ids"].float() / VOCAB)


def soft_targets(logits, batch):
    return F.cross_entropy(logits.flatten(0, 1), F.one_hot(batch["input_ids"].flatten(), VOCAB) * 0.5 + 0.5 / VOCAB)


def divergence(logits, batch):
    return F.kl_div(logits.log_softmax(-1), torch.full_like(logits, 1 / VOCAB), reduction="batchmean")


def several_terms(logits, batch):
    terms = torch.stack([cross_entropy(logits, batch), 0.1 * logits.logsumexp(-1).square().mean()])
    return 2 + terms.sum() / math.log(2) - 0.01 * summed(logits, batch)


def perplexity(logits, batch):
    return cross_entropy(logits, batch).exp()


def largest(logits, batch):
    return each_token(logits, batch).max()


def centred_on_the_batch(logits, batch):
    return cross_entropy(logits - logits.mean(0), batch)


def contrastive(logits, batch):
    rows = logits.mean(1)
    return F.cross_entropy(rows @ rows.T, torch.arange(rows.size(0), device=rows.device))


def in_micro_batches(loss, rows):
    """The program, and its loss and gradients on a step of micro-batches of `rows`, beside the original's."""
    model, batch = noisy(Logits), tokens(6)
    program = compiled(Logits, "tp1", loss=loss)
    module = lone_rank(program, model.state_dict())
    parts = [{key: value[start : start + rows] for key, value in batch.items()} for start in range(0, 6, rows)]
    work = [MicroBatch(module.variant(part, training=True), part) for part in parts]
    module.load(work, sum(part.counts() for part in work).float(), 1)
    got, want = sum(module() for _ in work), loss(model(batch["input_ids"]), batch)
    (got + want).backward()
    assert_close(got.item(), want.item(), "the loss")
    gradients = ({name: x.grad for name, x in named} for named in (module.held.items(), model.named_parameters()))
    assert_same_tensors(*gradients, "the gradient")
    return program


@pytest.mark.parametrize("rows", [4, 1])
@pytest.mark.parametrize(
    "loss",
    [
        *(summed, with_every_option, shifted, from_log_probabilities, masked, weighted_by_token, selected),
        *(mean_of_the_selected, mean_of_each_rows_mean, over_the_rows, over_the_len, over_the_elements),
        *(over_the_share_of_labels, over_counts_taken_in_two_steps, squared_error, soft_targets, divergence),
        *(over_the_elements_and_a_little, over_at_least_one, over_a_tensor_of_the_elements, several_terms),
    ],
)
def test_micro_batches_add_up_to_the_whole_batch(loss, rows):
    assert not in_micro_batches(loss, rows).manifest.training[0].pools


@pytest.mark.parametrize("loss", [perplexity, largest, centred_on_the_batch, contrastive, weighted_by_frequency])
def test_a_term_that_pools_over_the_batch_is_reported(loss):
    manifest = compiled(Logits, "tp1", loss=loss).manifest
    assert manifest.training[0].pools
    assert any("test_loss.py" in note and "micro-batch" in note for note in manifest.notes)


@pytest.mark.parametrize("size", [lambda x: float(x.size(0)), lambda x: int(x.numel()), lambda x: x.size(1)])
def test_a_sum_over_what_may_be_the_batchs_size_is_refused(size):
    with pytest.raises(dscc.DsccError, match="cannot tell whether the sum"):
        compiled(Logits, "tp1", loss=lambda logits, batch: summed(logits, batch) / size(batch["labels"]))


def test_a_term_that_pools_is_averaged_over_the_micro_batches():
    assert_trains_alike(Logits, "dp2", loss=perplexity, pooled=True)


@pytest.mark.parametrize(
    ("loss", "plan", "op"),
    [
        (with_every_option, "tp4", "linear_cross_entropy"),
        (with_a_ranks_tokens_banned, "tp2", "linear_cross_entropy"),
        (masked, "tp2dp2", "linear_cross_entropy"),
        (selected, "tp2pp2", "linear_cross_entropy"),
        (several_terms, "tp3", "reduce_logits"),
    ],
)
def test_a_users_loss_on_split_logits(loss, plan, op):
    program = assert_trains_alike(Logits, plan, loss=loss)
    assert op in program.source and "tp.gather(" not in program.source


@pytest.mark.parametrize("plan", ["tp1", "pp2dp2"])
def test_the_loss_is_no_mean_of_means(plan):
    batch = tokens(8, 15)
    counts = torch.tensor([0, 0, 1, 0, 3, 4, 15, 15])
    batch["labels"] = batch["input_ids"].roll(1).masked_fill(torch.arange(15) >= counts[:, None], -100)
    assert_trains_alike(LM, plan, [batch])


@pytest.mark.parametrize("rows", [1, 4, 8])
def test_gradients_do_not_scale_with_the_micro_batches(rows):
    batches = token_batches(lengths=[7])
    assert_trains_alike(partial(LM, depth=3), "pp3", batches, micro_rows=rows, config={"gradient_clipping": 0})


class Decays(LM):
    def loss(self, logits, labels):
        return super().loss(logits, labels) + 0.1 * sum(parameter.square().sum() for parameter in self.parameters())


def test_a_penalty_on_the_weights_counts_once():
    assert_trains_alike(Decays, "tp2pp2dp2")


def test_no_padding_joins_the_softmax():
    build = partial(LM, vocab=11)
    weights = build().state_dict() | {"head.weight": torch.zeros(11, 16), "head.bias": torch.zeros(11)}
    job = partial(train_compiled, batches=[tokens(vocab=11)], config=sgd_config(), weights=weights)
    for run in run_program(job, compiled(build, "tp4", tokens(vocab=11)), build):
        assert run.steps[0].loss == pytest.approx(math.log(11))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("loss", [shifted, masked])
def test_full_logits_never_exist(loss):
    vocab, rows, length = 32_000, 4, 130
    build = partial(Logits, vocab=vocab)
    module = lone_rank(compiled(build, "tp1", loss=loss), build().state_dict())
    with LargestTensor() as largest:
        lone_loss(module, tokens(rows, length, vocab=vocab)).backward()
    assert vocab < largest.elements <= rows * length * vocab / 4


class SqueezesOneRow(Logits):
    def forward(self, input_ids):
        places = torch.arange(input_ids.size(1))[None]
        if input_ids.size(0) != places.size(0):
            places = places.repeat(input_ids.size(0), 1)
        return (places / 10)[..., None] * super().forward(input_ids).unsqueeze(1).squeeze(1)


@pytest.mark.parametrize("loss", [masked, over_the_rows, mean_of_each_rows_mean])
def test_code_for_one_row_is_weighed_like_any_other(loss):
    program = assert_trains_alike(SqueezesOneRow, "tp1", loss=loss, micro_rows=1).covering(tokens(1))
    assert len(program.manifest.training) == 2
    assert not program.notes
