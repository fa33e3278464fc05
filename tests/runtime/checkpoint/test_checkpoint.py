"""A run that is saved under one plan goes on under another, and a fault loses no checkpoint."""

import json
import os
import random
import resource
import shutil
import signal
from functools import partial
from unittest.mock import patch

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dscc
from dscc.runtime.checkpoint.format import folder as folders
from dscc.runtime.checkpoint.format.index import checksum_of, read_index
from dscc.runtime.spec.boxes import flat_boxes, positions
from dscc.runtime.spec.errors import DsccError, RunError
from dscc.runtime.tensors.parts import select
from tests.models import loop_moe, tiny
from tests.runtime.engine.test_recipe import claim_fp16
from tests.support import harness
from tests.support.harness import compiled, run_program, share, token_batches
from tests.support.paths import FIXTURES

FIXTURE = FIXTURES / "checkpoints" / "version-1"
BATCHES = token_batches(8, (9, 14, 5, 9, 7))
SAVED, STATE = 2, {"rows": 16, "note": "größe", "best": None}


class Fused(tiny.Attention):
    """One matrix makes queries, keys and values, so a rank holds three separate runs of it; ranks share a KV head."""

    def __init__(self):
        super().__init__(heads=4, kv_heads=2)
        del self.q, self.k, self.v
        self.qkv = nn.Linear(tiny.WIDTH, 32)
        self.gain = nn.Parameter(torch.tensor(1.0))

    def project(self, x):
        return self.qkv(x * self.gain).split([16, 8, 8], -1)


def model(**parts):
    """It has a tie, a frozen weight and a buffer, all of which depend on the seed."""
    lm = tiny.LM(tied=True, attention=Fused, mlp=Shifted, **parts)
    lm.layers[1].mlp.up.weight.requires_grad_(False)
    return lm


class Shifted(tiny.MLP):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.randn(tiny.WIDTH))

    def forward(self, x):
        return super().forward(x + self.shift)


def noisy_model():
    return model(dropout=partial(nn.Dropout, 0.3), norm_over_rows=Normed)


class Normed(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(tiny.WIDTH)

    def forward(self, x):
        return super().forward(x.mT).mT


def adamw(named):
    """Groups by layer and shape, of which each stage has its own. A large `eps` keeps rounding from growing."""
    groups = {}
    for name, parameter in named:
        groups.setdefault((".1." in name, parameter.ndim > 1), []).append(parameter)
    entries = [{"params": x, "lr": 0.03 - 0.02 * late, "weight_decay": 0.1 * big} for (late, big), x in groups.items()]
    return torch.optim.AdamW(entries, eps=1e-4)


def decay(optimizer):
    schedulers = torch.optim.lr_scheduler
    parts = [schedulers.LambdaLR(optimizer, lambda step: (step + 1) / 3), schedulers.MultiStepLR(optimizer, [1], 0.5)]
    return schedulers.SequentialLR(optimizer, parts, [3])


def start(program, seed=0, config=None, **options):
    config = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2} | (config or {})
    return dscc.initialize(program, config=config, seed=seed, **{"optimizer": adamw, "scheduler": decay} | options)


def train(engine, until=None):
    return [engine.train_batch(share(engine, batch)).item() for batch in BATCHES[engine.global_step : until]]


def unbroken(folder, program, **options):
    """The losses after the save, and the weights at the save and at the end."""
    engine = start(program, **options)
    train(engine, SAVED)
    assert engine.save_checkpoint(folder, STATE) == folder / f"step-{SAVED}"
    saved = engine.full_state_dict()
    return saved, train(engine), engine.full_state_dict()


def resumed(folder, program, again=None, **options):
    engine = start(program, seed=1, **options)
    assert engine.load_checkpoint(folder) == STATE and engine.global_step == SAVED
    if again:
        engine.save_checkpoint(again, STATE)
    return engine.full_state_dict(), train(engine), engine.full_state_dict()


def on_ranks(job, folder, build, plan, *, dtype=None, **options):
    return run_program(partial(job, folder, **options), compiled(build, plan, dtype=dtype), build)[0]


def assert_equal_tensors(got, want):
    assert got.keys() == want.keys()
    assert [name for name in want if not torch.equal(got[name], want[name])] == []


def assert_continues(got, want):
    assert_equal_tensors(got[0], want[0])
    assert got[1] == pytest.approx(want[1], rel=1e-5)
    updates = ({name: run[2][name] - run[0][name] for name in run[0]} for run in (got, want))
    harness.assert_same_tensors(*updates, "update", 1e-3)


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, on_ranks(unbroken, folder, model, "tp2pp2")


@pytest.mark.slow
def test_a_run_goes_on_under_other_plans(saved_run, tmp_path):
    """Each plan saves what it has loaded, and the next one loads that."""
    folder, want = saved_run
    offload = {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}
    small = {"zero_optimization": {"sub_group_size": 300}}
    for plan, config in [("dp2zero3", small), ("tp4", None), ("tp2dp2zero2", offload), ("tp1", None)]:
        assert_continues(on_ranks(resumed, folder, model, plan, config=config, again=tmp_path / plan), want)
        folder = tmp_path / plan


def test_each_element_is_stored_once_and_nothing_is_pickled(saved_run):
    checkpoint = folders.newest(saved_run[0])
    assert folders.read_state(checkpoint) == STATE
    names = sorted(file.name for file in checkpoint.iterdir())
    assert names == [
        "index.json",
        *(f"{kind}-{r}-0.safetensors" for kind in ("optimizer", "weights") for r in range(4)),
    ]
    headers = (int.from_bytes(file.read_bytes()[:8], "little") + 8 for file in checkpoint.glob("weights-*"))
    stored = sum(file.stat().st_size for file in checkpoint.glob("weights-*")) - sum(headers)
    assert stored == sum(x.nbytes for x in (*model().parameters(), *model().buffers()))


def there_and_back(folder, program, **options):
    return unbroken(folder, program, **options), resumed(folder, program, **options)


def back_to_the_start(folder, program, **options):
    """An engine that has trained loads a checkpoint from before the optimizer had any state."""
    engine = start(program, **options)
    engine.save_checkpoint(folder)
    want = train(engine, 3)
    engine.save_checkpoint(folder)
    engine.load_checkpoint(folder / "step-0")
    assert train(engine, 3) == want


@pytest.mark.parametrize(
    ("plan", "dtype", "config"),
    [
        ("tp2pp2", "fp32", None),
        ("tp2sp", "bf16", None),
        ("dp2zero1", "bf16", None),
        ("dp2zero3", "bf16", {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}),
    ],
)
def test_the_same_plan_goes_on_exactly_with_dropout(tmp_path, plan, dtype, config):
    build = noisy_model if dtype == "fp32" else dropping_model
    want, got = on_ranks(there_and_back, tmp_path, build, plan, dtype=dtype, config=config)
    assert got[1] == want[1]
    assert_equal_tensors(got[2], want[2])


def dropping_model():
    return tiny.LM(tied=True, attention=Fused, mlp=tiny.MLP, dropout=partial(nn.Dropout, 0.3))


def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    return MixtralForCausalLM(
        MixtralConfig(vocab_size=harness.VOCAB, num_hidden_layers=2, num_local_experts=4, **sizes)
    )


def looped():
    return loop_moe.LoopMoE(vocab=harness.VOCAB, width=16, depth=2)


@pytest.mark.parametrize(
    ("build", "first", "then"), [(mixtral, "ep2", ["tp1"]), (looped, "ep2zero1", ["tp1", "ep2zero2"])]
)
def test_experts_go_on_under_other_plans(tmp_path, build, first, then):
    want = on_ranks(unbroken, tmp_path, build, first)
    for plan in then:
        assert_continues(on_ranks(resumed, tmp_path, build, plan, again=tmp_path), want)


def test_a_checkpoint_of_version_1_still_opens():
    """The losses are those of the run that saved it. Do not save it again: add a folder for a new version."""
    _, losses, _ = on_ranks(resumed, FIXTURE, model, "tp1")
    assert losses == pytest.approx(json.loads((FIXTURE / "losses.json").read_text()), rel=1e-5)


def with_other_optimizers(folder, program):
    for kind in (partial(torch.optim.SGD, momentum=0.9), torch.optim.NAdam, torch.optim.Adagrad, torch.optim.Adafactor):
        options = {"optimizer": lambda named, kind=kind: kind(named, lr=0.02), "scheduler": None}
        config = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 5}}}
        config["zero_optimization"] = {"stage": int(kind is torch.optim.Adagrad)}
        want, got = there_and_back(folder, program, config=config, **options)
        assert got[1] == want[1], kind
    for stage in (0, 3):
        back_to_the_start(folder / str(stage), program, config={"zero_optimization": {"stage": stage}})


def test_other_optimizers_and_going_back_to_step_0(tmp_path):
    on_ranks(with_other_optimizers, tmp_path, model, "tp1")


def with_a_state_that_is_no_json(folder, program):
    engine, state = start(program), {1: (2, {3}), "$": "tuple", "python": random.getstate()}
    engine.save_checkpoint(folder, state | {"torch": torch.get_rng_state()})
    want = torch.rand(3)
    got = engine.load_checkpoint(folder)
    torch.set_rng_state(got.pop("torch"))
    assert got == state and torch.equal(torch.rand(3), want)


def test_the_state_comes_back_with_its_types(tmp_path):
    on_ranks(with_a_state_that_is_no_json, tmp_path, model, "tp1")


def with_lora():
    return peft.get_peft_model(tiny.build_model(), peft.LoraConfig(r=2, target_modules=["q", "out", "up"]))


def test_the_frozen_base_of_lora_comes_from_the_checkpoint_and_not_the_seed(tmp_path):
    want, got = on_ranks(there_and_back, tmp_path, with_lora, "tp2pp2")
    assert got[1] == want[1]
    assert_equal_tensors(got[2], want[2])
    assert {"lora_" in name for name, x in got[2].items() if not torch.equal(x, want[0][name])} == {True}


def in_fp16(folder, program):
    """It starts from a scale that overflows, so the steps up to the save lower it."""
    claim_fp16(True)
    config = {"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}}
    first, second = (start(program, config=config) for _ in range(2))
    train(first, 3)
    first.save_checkpoint(folder)
    second.load_checkpoint(folder)
    return [(train(x), x.deepspeed.optimizer.loss_scale, x.deepspeed.skipped_steps) for x in (first, second)]


def test_the_loss_scale_is_kept(tmp_path):
    want, got = on_ranks(in_fp16, tmp_path, tiny.build_model, "tp1", dtype="fp16")
    assert got == want
    assert read_index(tmp_path / "step-3").progress["loss_scale"]["cur_scale"] < 2**20


def edit_index(change, *, by_dscc=True):
    """With `by_dscc`, the checksum fits what is then written."""

    def edit(checkpoint):
        index = json.loads((checkpoint / "index.json").read_text())
        change(index)
        index |= {"checksum": checksum_of(index)} if by_dscc else {}
        (checkpoint / "index.json").write_text(json.dumps(index))

    return edit


def flip_a_bit(checkpoint):
    content = (checkpoint / "optimizer-1-0.safetensors").read_bytes()
    (checkpoint / "optimizer-1-0.safetensors").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def repeat_a_piece(index):
    first, _ = index["values"]["layers.0.mlp.up.weight"]["pieces"]
    index["values"]["layers.0.mlp.up.weight"]["pieces"] = [first, first]


DAMAGE = {
    "weights-3-0.safetensors has 100 bytes": lambda path: os.truncate(path / "weights-3-0.safetensors", 100),
    "optimizer-1-0.safetensors has changed": flip_a_bit,
    "cannot read weights-0-0.safetensors": lambda path: (path / "weights-0-0.safetensors").unlink(),
    "index.json is not valid": lambda path: os.truncate(path / "index.json", 500),
    "cannot read index.json": lambda path: (path / "index.json").unlink(),
    "is no checkpoint of dscc": lambda path: (path / "index.json").write_text("[]"),
    "holds no checkpoint": shutil.rmtree,
    "has format version 3": edit_index(lambda index: index.update(version=3)),
    "index.json has changed since": edit_index(
        lambda index: index["settings"][0]["groups"][0]["values"].update(lr=1.01), by_dscc=False
    ),
    "lacks 'checksum'": edit_index(lambda index: index.pop("checksum"), by_dscc=False),
    "do not cover layers.0.mlp.up.weight": edit_index(repeat_a_piece),
    "do not cover exp_avg of norm.bias": edit_index(lambda x: x["moments"]["norm.bias"]["exp_avg"]["pieces"].pop()),
    "not in its folder": edit_index(lambda index: index["files"].update({"../other": {"size": 0, "crc32": 0}})),
    "another model: it has no norm.bias": edit_index(
        lambda index: [index[key].pop("norm.bias") for key in ("weights", "values", "moments")]
    ),
    "is SGD, and this run's is AdamW": edit_index(lambda index: index["settings"][0].update(optimizer="SGD")),
}


def refusals(folder, program):
    engine, messages = start(program), []
    before = engine.full_state_dict()
    for number in range(len(DAMAGE)):
        with pytest.raises(DsccError) as refusal:
            engine.load_checkpoint(folder / str(number))
        messages.append(str(refusal.value))
    assert_equal_tensors(engine.full_state_dict(), before)
    assert train(engine, 2) == train(start(program), 2)
    return messages


def wider_model():
    return model(vocab=harness.VOCAB + 1)


def test_a_bad_checkpoint_is_refused_on_every_rank_and_changes_nothing(saved_run, tmp_path):
    for number, damage in enumerate(DAMAGE.values()):
        damage(shutil.copytree(saved_run[0], tmp_path / str(number)) / f"step-{SAVED}")
    first, second = run_program(partial(refusals, tmp_path), compiled(model, "dp2zero1"), model)
    assert first == second
    assert [(want, got) for want, got in zip(DAMAGE, first, strict=True) if want not in got] == []
    with pytest.raises(DsccError, match=r"another model: embed.weight has shape \(23, 16\) there, and \(24, 16\) here"):
        on_ranks(resumed, saved_run[0], wider_model, "tp1")


def failing_saves(folder, program):
    engine, messages = start(program), []

    def fails(kind, *args, **options):
        with pytest.raises(kind) as failure:
            engine.save_checkpoint(*args, **options)
        messages.append(str(failure.value))

    for step in range(1, 4):
        train(engine, step)
        engine.save_checkpoint(folder, keep=2)
    engine.save_checkpoint(folder, "again", keep=2)
    train(engine, 4)
    fails(DsccError, folder, {"hook": print})
    fails(DsccError, folder, keep=0)
    fails(DsccError, folder.parent / f"disk-{engine.rank}")
    fails(RunError, folder / "step-3" / "index.json")
    # A limit on the size of files is a full disk for one rank.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]) if engine.rank == 1 else limits)
    fails(RunError, folder, keep=1)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    if engine.rank == 1:
        engine.deepspeed.module.held["layers.1.mlp.down.weight"].data[0, 0] = torch.inf
    fails(RunError, folder, keep=1)
    assert sorted(os.listdir(folder)) == ["step-2", "step-3"] or engine.rank
    assert engine.load_checkpoint(folder) == "again"
    return messages


def test_a_failed_save_raises_the_same_on_every_rank_and_publishes_nothing(tmp_path):
    first, second = run_program(partial(failing_saves, tmp_path / "run"), compiled(model, "tp2"), model)
    assert first == second
    wanted = (
        "cannot hold the state.hook",
        "keep must be",
        "do not see the same",
        "File exists",
        "File too large",
        "rank 1: layers.1.mlp.down.weight is not finite",
    )
    assert [(want, got) for want, got in zip(wanted, first, strict=True) if want not in got] == []


def killed(folder, program):
    """Rank 1 dies half-way through its part of step 2."""
    engine = start(program)
    train(engine, 1)
    engine.save_checkpoint(folder)
    train(engine, 2)
    with patch("os.fsync", (lambda _: os.kill(os.getpid(), signal.SIGKILL)) if engine.rank == 1 else os.fsync):
        engine.save_checkpoint(folder, keep=1)


def after_the_kill(folder, program):
    engine = start(program, seed=1)
    engine.load_checkpoint(folder)
    assert engine.global_step == 1
    train(engine, SAVED)
    engine.save_checkpoint(folder)
    return train(engine)


def test_a_killed_save_leaves_the_earlier_one_and_does_not_block_the_next(saved_run, tmp_path):
    with pytest.raises(RunError):
        on_ranks(killed, tmp_path, model, "tp2")
    assert sorted(os.listdir(tmp_path)) == [".draft-step-2", "step-1"]
    assert on_ranks(after_the_kill, tmp_path, model, "tp1") == pytest.approx(saved_run[1][1], rel=1e-5)
    assert sorted(os.listdir(tmp_path)) == ["step-1", "step-2"]


@pytest.mark.parametrize("renames", range(4))
def test_a_step_that_is_saved_again_is_there_at_every_moment(saved_run, tmp_path, renames):
    def save(step):
        folders.begin(tmp_path, step)
        shutil.copytree(saved_run[0] / f"step-{SAVED}", folders.draft_of(tmp_path, step), dirs_exist_ok=True)
        folders.publish(tmp_path, step)
        folders.prune(tmp_path, step, 1)

    def rename(*args, left=iter(range(renames, -1, -1)), real=os.rename):  # noqa: B008
        if not next(left):
            raise KeyboardInterrupt
        real(*args)

    save(1)
    with patch("os.rename", rename), pytest.raises(KeyboardInterrupt):
        save(1)
        save(2)
        save(2)
    assert folders.read_state(folders.newest(tmp_path)) == STATE
    save(3)
    assert os.listdir(tmp_path) == ["step-3"]


@st.composite
def boxes(draw, shape):
    """A box with several runs in one dim."""
    several = draw(st.integers(0, len(shape) - 1))
    edges = [sorted(draw(st.sets(st.integers(0, size), min_size=2, max_size=6))) for size in shape]
    runs = [tuple(zip(x[::2], x[1::2], strict=False)) for x in edges]
    return tuple(x if dim == several else x[:1] for dim, x in enumerate(runs))


@settings(deadline=None, derandomize=True)
@given(boxes((6, 5, 7)), boxes((6, 5, 7)), st.data())
def test_boxes_name_the_elements_that_they_stand_for(first, second, data):
    def elements(box):
        return select(torch.arange(210).view(6, 5, 7), dict(enumerate(box)))

    flat = elements(first).flatten().tolist()
    begin, end = sorted(data.draw(st.lists(st.integers(0, len(flat)), min_size=2, max_size=2)))
    assert [x for box in flat_boxes(first, begin, end) for x in elements(box).flatten().tolist()] == flat[begin:end]
    common = positions(second, first)
    found = [] if common is None else select(elements(first), common).flatten().tolist()
    assert found == sorted(set(flat) & set(elements(second).flatten().tolist()))
