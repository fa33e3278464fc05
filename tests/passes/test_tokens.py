"""The rewrites that spare work on tokens: what each one saves, where it must not, and that no result changes."""

from functools import partial
from random import Random

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import dscc
from dscc.runtime.rank.micro_batch import MicroBatch
from dscc.runtime.spec.tuning import TOKEN_REWRITES
from tests.models import ragged, routed, tiny
from tests.models.ragged import CAUSAL, LM, NEED_EVERY_PLACE, Masked, random_rows, rows_of
from tests.support.harness import (
    assert_computes_alike,
    assert_same_runs,
    assert_trains_alike,
    compiled,
    lone_loss,
    lone_rank,
    noisy,
    run_program,
    sgd_config,
    share,
    train_compiled,
)

RIGHT = rows_of("abcDEFGHIJ", "klMN......", "opqrsT....")
LEFT = rows_of("abcDEFGHIJ", "......klMN", "....opqrsT")
PAIRS = rows_of("abcdefGH..", "klmN......", "abcdefIJKL")
ODD = rows_of("......KLMN", "ab.cD.E...", "abcdefghij")
"""A label on a row's first token, which the padding before it predicts; holes; a row without a label."""
OFF = {"disable": TOKEN_REWRITES}


def sizes(program, build, batch):
    """How many tokens the layers run on, and how many the head does."""
    module = lone_rank(program, noisy(build).state_dict())
    live = MicroBatch(module.variant(batch, training=True), batch).live
    return live.tokens, live.labelled


def obstacles(program):
    return program.manifest.training[0].obstacles


@pytest.mark.parametrize(
    ("name", "left"),
    [("masked", 17), ("windowed", 17), ("capped", 17), ("unmasked", 26), ("convolution", 26), ("running sum", 26)],
)
def test_a_causal_model_runs_on_its_live_tokens(name, left):
    """A row's last token predicts nothing. Left padding goes only if the mixer obeys the mask, or is shared."""
    build = partial(LM, CAUSAL[name], CAUSAL[name])
    program = assert_computes_alike(build, [RIGHT, LEFT, PAIRS, ODD])
    assert [sizes(program, build, batch) for batch in (RIGHT, LEFT, PAIRS)] == [(17, 10), (left, 10), (13, 7)]
    assert obstacles(program) == {}


@pytest.mark.parametrize("mixer", [ragged.Encoder, ragged.Stock])
def test_an_encoder_keeps_its_tokens_and_shares_nothing(mixer):
    build = partial(LM, mixer, mixer)
    program = assert_computes_alike(build, [RIGHT, LEFT, PAIRS, ODD])
    assert [sizes(program, build, batch) for batch in (RIGHT, LEFT, PAIRS)] == [(20, 10), (20, 10), (22, 7)]
    assert obstacles(program) == {"prefixes": "a place reads later ones"}


@pytest.mark.parametrize("name", NEED_EVERY_PLACE)
def test_what_comes_before_a_mixer_that_needs_every_place_keeps_them(name):
    build = partial(LM, Masked, NEED_EVERY_PLACE[name])
    long = rows_of(*(row.ljust(44, ".") for row in ("abCD", "abcdEFGHIJKLMNOPQRSTUVWXYZABCDEFGHIJ", "abcdE")))
    program = assert_computes_alike(build, [RIGHT, LEFT, PAIRS, long])
    if name == "ignores its mask":  # Attention is known to read all of a row, and only rows without a label go.
        assert sizes(program, build, RIGHT) == (30, 10)
    else:
        assert "attend_tokens" not in program.source
        assert " at ragged.py:" in obstacles(program)["padding"]


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (ragged.picked, (20, 10)),
        (ragged.weighted, (17, 10)),
        (ragged.log_probabilities, (17, 10)),
        (ragged.among_allowed, (17, 10)),
        (ragged.normalised, (20, 10)),
        (ragged.mean_of_labelled, (20, 10)),
        (ragged.last_label, (20, 3)),
        (ragged.first_place, (3, 3)),
    ],
)
def test_the_loss_tells_which_places_it_reads(loss, expected):
    build = partial(LM, Masked, loss=loss)
    assert sizes(assert_computes_alike(build, [RIGHT, LEFT, PAIRS, ODD]), build, RIGHT) == expected


def test_a_custom_function_runs_on_the_list_if_it_treats_tokens_alone():
    program = assert_computes_alike(partial(LM, CAUSAL["own function"], Masked), [RIGHT, PAIRS])
    assert obstacles(program) == {} and "to_rows" not in program.source


def test_an_expert_that_counts_its_tokens_counts_the_padding_too():
    program = assert_computes_alike(partial(LM, Masked, mlp=ragged.ScaledByLoad), [RIGHT, PAIRS])
    assert "counts tokens" in obstacles(program)["padding"]
    assert program.manifest.training[0].pools


def test_a_term_over_all_places_keeps_them():
    program = assert_computes_alike(partial(LM, Masked, loss=ragged.with_z_loss), [RIGHT, PAIRS])
    assert obstacles(program)["padding"].startswith("sum at ragged.py:")


@pytest.mark.parametrize(
    ("disable", "tokens", "labelled"),
    [((), 13, 7), ("prefixes", 19, 7), ("padding", 24, 7), ("padding,prefixes", 30, 7), ("labels", 13, None)],
)
def test_each_rewrite_saves_its_own_matmuls(disable, tokens, labelled):
    """They are counted as they run. Without `labels` the last layer runs on the live tokens, and the head on all."""
    build = partial(LM, ragged.Unmasked)
    program = assert_computes_alike(build, [PAIRS, RIGHT, ODD], tuning={"disable": disable})
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        lone_loss(lone_rank(program, noisy(build).state_dict()), PAIRS)
    counts = counter.get_flop_counts()["Global"]
    flops = sum(counts.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))
    before, after, head = 3 * 16 * 16, 16 * 16 + 2 * 16 * 24, 16 * 23
    assert flops == 2 * (tokens * before + (labelled or tokens) * after + (labelled or 30) * head)


def test_a_dense_batch_is_not_copied():
    build, row = partial(LM, Masked), "".join(chr(ord("A") + place % 26) for place in range(40))
    batch = rows_of(row, row[::-1])
    assert sizes(assert_computes_alike(build, [batch]), build, batch) == (80, 80)


def test_rows_with_dropout_share_nothing_in_training():
    program = compiled(partial(LM, Masked, Masked, mlp=partial(nn.Dropout, 0.1)), "tp1", PAIRS)
    assert "draws random numbers" in obstacles(program)["prefixes"]
    assert program.manifest.evaluation[0].obstacles == {}


class ByLength(LM):
    """Each place is told how long its row is, so rows that begin alike do not compute alike."""

    def forward(self, input_ids, attention_mask, labels):
        x = self.embed(input_ids) * attention_mask.sum(1)[:, None, None] / 8
        return self.loss(self.head(self.layers[0](x, attention_mask)), labels)


def test_a_prefix_is_shared_only_if_all_of_its_inputs_agree():
    build, alike = partial(ByLength, Masked), rows_of("abcdefGH..", "klmN......", "abcdefIJ..")
    program = assert_computes_alike(build, [PAIRS, alike])
    assert [sizes(program, build, batch)[0] for batch in (PAIRS, alike)] == [19, 11]


def test_an_expert_that_only_padding_reaches_is_not_idle():
    """PyTorch gives it a gradient of zero, and so decays it. Only the padding itself can tell."""
    program = compiled(partial(LM, Masked, mlp=routed.SkipsIdle), "tp1", RIGHT)
    assert "padding included" in obstacles(program)["padding"]


def test_rows_that_users_have_packed_stay_apart():
    ids = RIGHT["input_ids"]
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 0, 1, 2], [0, 1, 0, 1, 2, 3, 4, 5, 6, 7], [*range(10)]])
    batch = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    build = partial(routed.mixtral, num_hidden_layers=2, sliding_window=4)
    program = assert_computes_alike(build, [batch, batch | {"position_ids": positions.flip(1) // 2}])
    assert "attend_tokens" in program.source and "documents=" in program.source


class ByPositions(Masked):
    """Its mask compares the numbers that stand in the place of an attention mask, whatever their order."""

    def forward(self, x, positions):
        q, k, v = (part.unflatten(-1, (-1, self.size)).transpose(1, 2) for part in self.project(x))
        shown = positions[:, None, None, :] <= positions[:, None, :, None]
        return self.out(nn.functional.scaled_dot_product_attention(q, k, v, shown).transpose(1, 2).flatten(2))


def test_a_mask_of_positions_is_causal_only_while_they_rise():
    build, rising = partial(LM, ByPositions, ByPositions), torch.arange(10).expand(3, 10)
    batches = [PAIRS | {"attention_mask": positions} for positions in (rising, rising % 4)]
    program = assert_computes_alike(build, batches)
    assert [sizes(program, build, batch)[0] for batch in batches] == [13, 30]


@pytest.mark.parametrize("seed", range(8))
def test_random_models_and_batches_compute_alike(seed):
    random = Random(seed)
    kinds = [*CAUSAL.values(), *CAUSAL.values(), ragged.Encoder, *NEED_EVERY_PLACE.values()]
    loss = random.choice([ragged.shifted, ragged.shifted, ragged.weighted, ragged.log_probabilities, ragged.picked])
    build = partial(LM, *random.choices(kinds, k=2), mlp=random.choice([tiny.MLP, routed.Indexed]), loss=loss)
    batches = [RIGHT, *(random_rows(random, random.randint(1, 5), random.randint(3, 48)) for _ in range(12))]
    disabled = [rewrite for rewrite in TOKEN_REWRITES if random.random() < 0.2]
    assert_computes_alike(build, batches, tuning={"disable": disabled})


@pytest.mark.parametrize("seed", range(5))
def test_random_plans_train_as_they_do_without_the_rewrites(seed):
    random = Random(seed)
    plan = ["tp2sp", "pp2dp2", "dp2zero3", "tp2pp2sp", "ep2"][seed]
    mixers = [*random.choices([*CAUSAL.values(), *NEED_EVERY_PLACE.values()]), *random.choices([*CAUSAL.values()], k=2)]
    build = partial(LM, *mixers, mlp=routed.Indexed if plan == "ep2" else tiny.MLP)
    tuning = {"recompute": random.choice(["none", "selective", "full"])}
    batches = [random_rows(random, 8, length) for length in (9, 36, 4)]
    for batch in batches:
        batch["labels"][2:4] = -100  # A micro-batch without a live token.
    start = noisy(build).state_dict()
    job = partial(train_compiled, batches=batches, config=sgd_config(), weights=start)
    with_them, without = (
        run_program(job, compiled(build, plan, RIGHT, tuning=tuning | more), build) for more in ({}, OFF)
    )
    assert_same_runs(with_them, without[0], start)


def trimmed(batch):
    """As a collator pads it: to its own longest row."""
    length = int(batch["attention_mask"].sum(1).max())
    return {key: x[:, :length] for key, x in batch.items()}


def tokens_run(program, batch):
    """The tokens in each micro-batch that this rank runs, and the share of the step's work that is skipped."""
    engine, counts = dscc.initialize(program, config=sgd_config()), []
    stage = engine.deepspeed.module.model
    stage.register_forward_pre_hook(lambda _, args: counts.append(args[-1].tokens))
    engine.train_batch(map(trimmed, share(engine, batch)))
    return counts, engine.work.skipped


UNEVEN = rows_of(
    *("abCDEFGHIJKL", "bcDEFGHIJKLM", "cdEFGHIJKLM.", "deFGHIJKLM.."),
    *("efG.........", "fgH.........", "ghIJ........", "hiJKL......."),
)


def test_rows_are_regrouped_so_that_no_rank_waits():
    build = partial(LM, Masked, Masked)
    program = assert_trains_alike(build, "dp2zero2", [UNEVEN], trim=trimmed)
    (first, skipped), (second, _) = run_program(partial(tokens_run, batch=UNEVEN), program, build)
    assert sorted(first + second) == [13, 13, 13, 13]  # They were given as 22, 19, 4 and 7.
    # It is counted as the rows were given, where two of the micro-batches are dense and stay whole.
    assert skipped == pytest.approx(1 - 56 / 66, abs=0.02)


class FromTheEnd(LM):
    def forward(self, input_ids, attention_mask, labels):
        x = self.embed(input_ids) + self.positions(torch.arange(input_ids.size(1)).flip(0))
        return self.loss(self.head(self.layers[0](x, attention_mask)), labels)


def but_the_last(logits, labels):
    return ragged.shifted(logits[:, :-1], labels[:, :-1])


@pytest.mark.parametrize(
    ("build", "may_grow"),
    [
        (partial(routed.mixtral, num_hidden_layers=1), True),
        (partial(LM, ragged.Encoder), True),
        (partial(LM, ragged.IgnoresMask), False),
        (partial(FromTheEnd, Masked), False),
        (partial(LM, Masked, loss=but_the_last), False),
    ],
)
def test_a_row_is_padded_further_only_if_its_length_changes_nothing(build, may_grow):
    module = lone_rank(compiled(build, "tp1", RIGHT), noisy(build).state_dict())
    fillers = MicroBatch(module.variant(RIGHT, training=True), RIGHT).live.fillers
    assert fillers == ({"input_ids": 0, "attention_mask": 0, "labels": -100} if may_grow else None)


def test_rows_stay_where_a_term_pools_over_the_micro_batch():
    program = compiled(partial(routed.mixtral, output_router_logits=True), "tp1", RIGHT)
    assert "router" in obstacles(program)["balance"]
    assert "weigh_rows" not in program.source
