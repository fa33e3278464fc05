"""`dscc train`: settles the data and the config before launch, then runs the loop on every rank."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from dscc import api
from dscc.commands.faster import faster_settings
from dscc.commands.feed import Data, open_data, own_data, with_tokenizer
from dscc.commands.plan import settled_for_training
from dscc.commands.ranks import fitted_plan, on_ranks
from dscc.commands.request import Request
from dscc.commands.resuming import origin_of, placeholders, require_same_commits
from dscc.commands.settings import EVAL_ROWS, KEEP, LENGTH, MICRO, RATE, SAVE_SECONDS, TOTAL, Saved, Settings
from dscc.commands.target import Target
from dscc.models import source_of
from dscc.runtime import timeout
from dscc.runtime.config import UNTIL_OPTIMIZER, Resolved, auto_sizes, read_config, resolve_config
from dscc.runtime.corpus.tokenizer import BYTES
from dscc.runtime.data import Batches
from dscc.runtime.data_rows import Synthetic
from dscc.runtime.errors import DsccError, RunError
from dscc.runtime.hosts import hosts
from dscc.runtime.init import Init
from dscc.runtime.launch import Stopped, warm_up
from dscc.runtime.launchers import is_first, launched
from dscc.runtime.loop import Evaluation, Loop, Saving
from dscc.runtime.optimizer import from_config
from dscc.runtime.program import Program
from dscc.runtime.rates import Rates
from dscc.runtime.run_folder import RunFolder, new_run
from dscc.runtime.signals import stop_with_launcher
from dscc.runtime.terminal import say

_WARMUP = "warmup_num_steps"
# The schedulers that do not go by the optimizer's rate: the entry that they take in its place, and its default.
_OWN_RATE = {
    "WarmupLR": ("warmup_max_lr", None),
    "WarmupDecayLR": ("warmup_max_lr", 1e-3),
    "OneCycle": ("cycle_max_lr", None),
    "LRRangeTest": ("lr_range_test_min_lr", 1e-3),
    "OneCycleLR": ("max_lr", None),
    "CyclicLR": ("max_lr", None),
}


def run(request: Request, settings: Settings, target: Target) -> None:
    if launched():
        _set_timeout(settings)
        stop_with_launcher()
    with ExitStack() as stack:
        with hosts().patiently():  # One task may have to download or tokenise what the others find in a cache.
            training = _prepared(request, settings, target, stack)
        if training and (number := training()):
            raise Stopped(number)


def _prepared(request: Request, settings: Settings, target: Target, stack: ExitStack) -> Callable[[], int] | None:
    """What trains, unless the run has ended already. `stack` takes the claim on the run's folder."""
    config, first = read_config(settings.config), is_first()
    folder = _folder_of(request, settings)
    checkpoint = folder.checkpoint(resume=settings.resume) if folder else None
    saved, notes = Saved.read(checkpoint) if checkpoint else None, list[str]()
    if saved and checkpoint:
        settings, notes = saved.continued(settings, config)
        request = replace(request, dtype=request.dtype or _kept_dtype(saved, config), recorded=origin_of(checkpoint))
        config = saved.recipe | config
    elif settings.resume:
        notes.append(f"{settings.out} holds no checkpoint, so the run starts from its first step")
    if not launched():
        warm_up()
    request, settings = settled_for_training(request, target, settings, config)
    program = request.program().for_device()
    resolved = _resolved(config, settings, request, program)
    if saved:
        require_same_commits(request.recorded, program.manifest.recipe.origin)
        notes += saved.changes_to_model(_model_options(program), settings.out)
        saved.require_same_optimizer(resolved.values, settings.out)
    if "optimizer" in config and _own_optimizer(program):
        notes.append("the config's optimizer is not used, as the model's file defines optimizer()")
    program = program.in_dtype(resolved.dtype)
    if saved and not settings.tokenizer and _trained_on_bytes(program, settings, saved):
        settings = replace(settings, tokenizer=BYTES)
    if settings.tokenizer:
        program = with_tokenizer(program, settings.tokenizer)
        settings = replace(settings, tokenizer=program.manifest.recipe.tokenizer)
    data, evaluation = _data(program, settings, saved, notes)
    program, loop = _planned(program, settings, resolved, data, evaluation)
    if folder:
        # A default that was stored as if it were given would cut the examples of --eval-data after a resume.
        length = settings.length if settings.eval_data else data.limit
        kept = replace(settings, length=length, batch=resolved.values[TOTAL], seed=data.batches.seed).remembered()
        rows = data.batches.rows.identity, data.batches.held_out
        state = Saved(kept, Saved.recipe_of(config), resolved.values["optimizer"], resolved.dtype, *rows)
        state = replace(state, model=_model_options(program))
        seconds = None if settings.no_save or settings.save_every else SAVE_SECONDS
        saving = Saving(folder, settings.save_every, seconds, settings.keep or KEEP, bool(saved), state.to_state())
        loop = replace(loop, saving=saving)
        if first:
            stack.enter_context(folder.claimed())
            if folder.checkpoint(resume=settings.resume) != checkpoint:
                raise DsccError(f"another run has just saved to {settings.out}", "start this one again")
    if first:
        _announce(program, settings, resolved, data, saved, notes)
        if folder and not settings.out:
            say(f"the run's folder is {folder.path}")
    if saved and saved.step >= settings.last_step:
        return None
    return partial(_naming_what_is_left, loop, partial(_train, settings, resolved.values, loop), program)


def _folder_of(request: Request, settings: Settings) -> RunFolder | None:
    """Without `--out`, each launched rank makes up a name, and rank 0's counts."""
    if settings.out:
        return RunFolder(settings.out.expanduser())
    return None if settings.no_save else RunFolder(new_run(request.model))


def _naming_what_is_left(loop: Loop, job: Callable[[Program], int], program: Program) -> int:
    try:
        return on_ranks(job, program, polite=bool(loop.saving and loop.saving.has_checkpoints))
    except RunError as error:
        if loop.saving and (left := loop.saving.folder.checkpoint(resume=True)):
            error.args = (f"{error}\n  the newest checkpoint is {left}; --resume goes on from it",)
        raise


def _train(settings: Settings, config: dict[str, Any], loop: Loop, program: Program) -> int:
    _set_timeout(settings)
    if loop.saving and not settings.out:
        loop = replace(loop, saving=replace(loop.saving, folder=hosts().share(loop.saving.folder)[0]))
    by_flags = (settings.warmup or settings.decay) and "scheduler" not in config
    scheduler = partial(Rates, factor=settings.rate_factor()) if by_flags else _own_scheduler(program)
    optimizer, seed = _own_optimizer(program), loop.data.seed
    start = partial(api.initialize, program, config=config, optimizer=optimizer, scheduler=scheduler, seed=seed)
    init = Init(settings.init or Init.SERIAL)
    if not (loop.saving and loop.saving.resume):
        return loop.run(start(init=init))
    with hosts().patiently():
        weights = placeholders(program, seed, init)
    return loop.run(start(weights=weights))


def _set_timeout(settings: Settings) -> None:
    if settings.timeout:
        os.environ[timeout.VARIABLE] = str(settings.timeout)


def _own_optimizer(program: Program) -> Any:
    return source_of(program).optimizer if program.manifest.recipe.origin else None


def _own_scheduler(program: Program) -> Any:
    return source_of(program).scheduler if program.manifest.recipe.origin else None


def _kept_dtype(saved: Saved, config: dict[str, Any]) -> str | None:
    """The run's, unless the config turns it off or another on."""
    for name, dtype in (("bf16", "bfloat16"), ("bfloat16", "bfloat16"), ("fp16", "float16")):
        enabled = section.get("enabled") if isinstance(section := config.get(name), dict) else None
        if enabled is True or (enabled is False and dtype == saved.dtype):
            return None
    return saved.dtype


def _model_options(program: Program) -> dict[str, Any] | None:
    """By flag and name. None for a program that was compiled from a Python object."""
    origin, steps = program.manifest.recipe.origin, program.manifest.recipe.steps or ()
    if origin is None:
        return None
    experts = next((step.argument for step in steps if step.method == "replace_moe"), None)
    flags = {"--arg": origin.args, "--lora": origin.lora, "--moe": experts}
    return {f"{flag} {key}": x for flag, given in flags.items() if isinstance(given, dict) for key, x in given.items()}


def _resolved(config: dict[str, Any], settings: Settings, request: Request, program: Program) -> Resolved:
    plan = fitted_plan(program)
    auto: dict[str, Any] = {
        "scheduler.params.total_num_steps": settings.decay_steps or settings.last_step,
        "optimizer.params.lr": RATE,
        **auto_sizes(program.manifest),
        **(UNTIL_OPTIMIZER if _own_optimizer(program) else {}),
    }
    auto |= {f"scheduler.params.{_WARMUP}": settings.warmup} if settings.warmup else {}
    resolved = resolve_config(settings.written_into(config, plan), plan, dtype=program.manifest.dtype, auto=auto)
    if request.dtype not in (None, resolved.dtype):
        raise DsccError(f"--dtype is {request.dtype}, but the DeepSpeed config trains in {resolved.dtype}", "drop one")
    if not _own_optimizer(program):
        from_config(resolved.values["optimizer"])
    scheduler = resolved.values.get("scheduler")
    if _own_scheduler(program) and (scheduler or settings.warmup or settings.decay):
        other = "the DeepSpeed config has a scheduler" if scheduler else "--warmup and --decay set a schedule"
        raise DsccError(f"{other}, and the model's file defines scheduler()", "drop one")
    if scheduler and (settings.decay or settings.warmup not in (None, scheduler.get("params", {}).get(_WARMUP))):
        raise DsccError(
            "--warmup and --decay set a schedule, and so does the DeepSpeed config",
            f'drop one; --warmup also fills a {_WARMUP} of "auto"',
        )
    if scheduler and settings.lr is not None and scheduler["type"] in _OWN_RATE:
        key, default = _OWN_RATE[scheduler["type"]]
        if (rate := scheduler.get("params", {}).get(key, default)) not in (None, settings.lr):
            raise DsccError(
                f"--lr has no effect, because the config's {scheduler['type']} has a {key} of {rate}",
                "set the rate there" + (', or write "auto" for it' if key == "warmup_max_lr" else ""),
            )
    if settings.decay_steps and not (settings.decay or scheduler):
        raise DsccError("--decay-steps has no effect without a decay", "add --decay linear or --decay cosine")
    for flag, value in (("--lr", settings.lr), ("--weight-decay", settings.weight_decay)):
        if value is not None and _own_optimizer(program):
            raise DsccError(f"{flag} has no effect, because the model's file defines optimizer()", "set it there")
    return resolved


def _trained_on_bytes(program: Program, settings: Settings, saved: Saved) -> bool:
    """A run that recorded no choice of tokenizer took bytes wherever none was known then."""
    if "tokenizer" in saved.settings or program.manifest.recipe.tokens is None:
        return False
    with suppress(DsccError):
        _data(program, settings, saved, [])
        return False
    with suppress(DsccError):
        _data(with_tokenizer(program, BYTES), settings, saved, [])
        return True
    return False


def _data(program: Program, settings: Settings, saved: Saved | None, notes: list[str]) -> tuple[Data, Batches | None]:
    """The rows to train on, and any to evaluate on."""
    options = settings.length, settings.seed or 0
    data = None if settings.data else own_data(program, *options, usual_length=LENGTH)
    if not (data or settings.data):
        stand_in = "random tokens" if program.manifest.recipe.tokens else "the rows of its example batch"
        notes.append(f"without --data or a dataset() in its file, the model trains on {stand_in}")
    data = data or open_data(program, settings.data, *options, usual_length=LENGTH)
    batches, most, held = data.batches, settings.eval_rows or EVAL_ROWS, None
    notes += data.notes
    if settings.eval_data:
        other = open_data(program, settings.eval_data, settings.length, 0, usual_length=data.limit or LENGTH)
        held = replace(other.batches, held_out=min(most, other.batches.rows.count))
        batches = replace(batches, held_out=saved.held_out if saved else 0)
        notes += other.notes
    elif isinstance(batches.rows, Synthetic) and (settings.eval_every or settings.eval_rows):
        held = replace(batches, held_out=most)  # There are so many rows that training meets none of these.
    elif settings.eval_every or settings.eval_rows:
        count, size = batches.rows.count, settings.eval_rows or min(most, max(1, batches.rows.count // 10))
        if size >= count:
            raise DsccError(f"cannot hold out {size} of the data's {count} rows", "give more data, or --eval-data")
        held = batches = replace(batches, held_out=size)
        notes.append(f"{size:,} of {count:,} rows are held out for evaluation")
    if saved:
        saved.require_same_data(batches.rows.identity, batches.held_out, settings.out)
    return replace(data, batches=batches), held


def _planned(
    program: Program, settings: Settings, resolved: Resolved, data: Data, held: Batches | None
) -> tuple[Program, Loop]:
    """The program with code for every batch of the run, so that what it cannot take is refused before launch."""
    rows, micro = resolved.values[TOTAL], resolved.values[MICRO]
    samples = data.batches.samples(micro)
    for sample in samples.values():
        program = program.covering(sample)
    if held:
        for size in sorted({min(micro, held.held_out), held.held_out % micro} - {0}):
            program = program.covering(next(held.held_out_share(dp_rank=0, dp_size=1, rows=size)), training=False)
    share = rows / micro / fitted_plan(program).world
    flops = {length or data.length: program.flops(sample) * share for length, sample in samples.items()}
    evaluation = Evaluation(held, settings.eval_every) if held else None
    return program, Loop(data.batches, settings.last_step, data.length, flops, evaluation, None)


def _announce(
    program: Program, settings: Settings, resolved: Resolved, data: Data, saved: Saved | None, notes: list[str]
) -> None:
    rows, plan = resolved.values[TOTAL], fitted_plan(program)
    if saved and saved.step >= settings.last_step:
        say(f"the run in {settings.out} is at step {saved.step} already; a larger --steps takes it further")
        return
    if saved and saved.settings["batch"] != rows:
        notes = [*notes, f"the run goes on with {rows} rows a step, where it had {saved.settings['batch']}"]
    for note in (*program.manifest.notes, *resolved.notes, *notes, *faster_settings(program, plan, resolved)):
        say(f"note: {note}")
    up_to = "up to " * (len(data.batches.samples(1)) > 1)
    sizes = f"{rows} rows" + (f" of {up_to}{data.length} tokens" if data.length else "")
    start = f", going on from step {saved.step}" if saved else ""
    ranks = f"{plan.world} rank{'s' * (plan.world > 1)}"
    say(f"training {program.manifest.model} at {program.plan} on {ranks}, {sizes} a step{start}")
