"""The methods of a trainer that dscc overrides. The user's class lies between the two classes here."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import Trainer, TrainerCallback

from dscc.runtime.engine.engine import Engine
from dscc.runtime.spec.errors import DsccError
from dscc.trainer import saving
from dscc.trainer.bridge import Bridge
from dscc.trainer.model.spellings import traceable_noise
from dscc.trainer.model.weightless import has_adapters
from dscc.trainer.replicas import ReplicaState


class _Bridged(Trainer):
    _bridge: Bridge
    _replicas: ReplicaState
    _is_first_of_replica: bool
    _last_checkpoint: Path | None = None


class _Ending(TrainerCallback):
    """It comes first, so that the user's callbacks find the trained weights at the end."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._bridge.give_back()
        stand_in, engine = self._bridge.model.stand_in, self._bridge.started_engine
        if engine and stand_in.is_standing and has_adapters(stand_in.model):
            with stand_in.as_itself():
                stand_in.adapters = saving.adapters_of(engine, stand_in.model)


def saves_by_itself(trainer: Any) -> bool:
    return type(trainer)._save is not Trainer._save


class Outer(_Bridged):
    """Encloses the user's methods."""

    @property
    def engine(self) -> Engine:
        """The engine that trains the model, once that has been called."""
        engine = self._bridge.started_engine
        if engine is None:
            raise DsccError("the trainer has no engine yet", "it starts at the first step of train() or evaluate()")
        return engine

    def train(self, *args: Any, **kwargs: Any) -> Any:
        callbacks, ending = self.callback_handler.callbacks, _Ending(self._bridge)
        callbacks.insert(0, ending)
        try:
            with self._bridge.serving(training=True), traceable_noise():
                return super().train(*args, **kwargs)
        finally:
            callbacks.remove(ending)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._bridge.serving():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._bridge.serving():
            return super().predict(*args, **kwargs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        own = super(Outer, type(self)).training_step  # A rehearsal runs it on a copy of the trainer.
        return self._bridge.training_step(lambda trainer, batch: own(trainer, model, batch, *args, **kwargs), inputs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        with self._bridge.as_itself():
            return super().create_optimizer(*args, **kwargs)

    def get_train_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._replicas.as_replica():
            return super().get_train_dataloader(*args, **kwargs)

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._replicas.as_replica():
            return super().get_eval_dataloader(*args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._replicas.as_replica():
            return super().get_test_dataloader(*args, **kwargs)


class Inner(_Bridged):
    """What the user's methods reach through `super()`, in the place of `Trainer`'s own."""

    _needs_loss_only = False

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any) -> Any:
        """`Trainer`'s own objective reads only the loss, so a fused head need not make the logits for it."""
        with _set(self._bridge, "keep_logits", return_outputs and not self._needs_loss_only):
            return super().compute_loss(model, inputs, return_outputs, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        is_stock = getattr(self.compute_loss, "__func__", None) is Inner.compute_loss
        with _set(self, "_needs_loss_only", prediction_loss_only and is_stock):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def _clip_grad_norm(self, model: Any) -> float | None:
        return self._bridge.engine().grad_norm

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> float | None:
        return self._bridge.engine().grad_norm

    def floating_point_ops(self, inputs: Any) -> Any:
        """They are summed over all ranks."""
        return super().floating_point_ops(inputs) if self._is_first_of_replica else 0

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if not self._bridge.takes_log(logs):
            super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self._bridge.is_itself:
            super().save_model(output_dir, _internal_call)
            return
        if saves_by_itself(self) and not self._bridge.model_is_weightless:  # It may read any of the model's weights.
            self._bridge.model.pause()
            super().save_model(output_dir, _internal_call)
            self._bridge.model.resume()
            return
        folder = str(self.args.output_dir) if output_dir is None else output_dir
        with self._bridge.serving():
            engine, stand_in = self._bridge.engine(), self._bridge.model.stand_in
            saving.save_model(engine, stand_in, Path(folder), lambda state: self._save(folder, state_dict=state))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        engine = self._bridge.engine()
        with self._bridge.as_itself():
            saving.save_run(engine, self, Path(output_dir), self._last_checkpoint)
        self._last_checkpoint = Path(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        """One for each replica, so that its ranks go on alike under any plan."""
        if self._is_first_of_replica:
            with self._replicas.as_replica():
                super()._save_rng_state(output_dir)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        with self._replicas.as_replica():
            super()._load_rng_state(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._bridge.resume_from = saving.run_in(Path(resume_from_checkpoint))
        self._last_checkpoint = Path(resume_from_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            saving.load_schedule(self, Path(checkpoint))

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(str(self.state.best_model_checkpoint))
        self._bridge.engine()


@contextmanager
def _set(owner: object, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
