"""The Llamas of the benchmarks, and dscc's side for them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from ranks import Step, device, greatest, world
from sides import MODEL_OPTIONS, Trainer, deepspeed_config, dscc_engine, fed
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import dscc
from dscc.models import model_of
from dscc.runtime.measure.tensor_meter import TensorMeter


@dataclass(frozen=True)
class Llama:
    """A model, and the size of its step."""

    layers: int = 4
    vocabulary: int = 32_000
    width: int = 512
    hidden: int = 1376
    """The MLP's width."""
    rows: int = 4
    """In a micro-batch."""
    length: int = 256
    micro_batches: int = 1

    def build(self) -> LlamaForCausalLM:
        sizes = {"hidden_size": self.width, "intermediate_size": self.hidden, "num_attention_heads": 8}
        sizes |= {"num_hidden_layers": self.layers, "vocab_size": self.vocabulary}
        return LlamaForCausalLM(LlamaConfig.from_dict(sizes | MODEL_OPTIONS))

    def save(self, folder: Path) -> None:
        torch.manual_seed(0)
        self.build().save_pretrained(folder)

    @property
    def tokens(self) -> int:
        return self.micro_batches * self.rows * self.length

    @property
    def example(self) -> dict[str, Tensor]:
        """A micro-batch."""
        return {key: torch.zeros(self.rows, self.length, dtype=torch.int64) for key in ("input_ids", "labels")}

    def flops(self, program: dscc.Program) -> float:
        return self.micro_batches * program.flops(self.example)

    def fed(self, trainer: Trainer) -> Step:
        return fed(trainer, self.vocabulary, self.micro_batches * self.rows, self.length)

    def side(self, set_up: Callable[["Llama", Path], Trainer], folder: Path) -> Step:
        return self.fed(set_up(self, folder))

    def trainer(self, program: dscc.Program, weights: Path | None = None) -> Trainer:
        engine = dscc_engine(program, deepspeed_config(self.rows, self.micro_batches), weights)
        return lambda ids: float(engine.train_batch({"input_ids": x, "labels": x} for x in ids.split(self.rows)))


WIDE, DEEP, PIPELINED = Llama(), Llama(layers=12, vocabulary=8000), Llama(rows=1, micro_batches=8)


def dscc_side(llama: Llama, folder: Path, *, plan: str, **options: Any) -> Trainer:
    """`plan` has a `{}` for the number of ranks."""
    return llama.trainer(dscc.compile(llama.build, plan=plan.format(world()[1]), **options), folder)


@dataclass(frozen=True)
class Metered:
    """A program that has taken two steps."""

    step: Step
    loss: float
    megabytes: float
    """The most that a rank's tensors took in the second step, which has the optimizer's state."""


def metered(llama: Llama, program: dscc.Program) -> Metered:
    # These may trace the model, which cannot be done under the meter.
    program, _ = program.covering(llama.example), model_of(program).source
    with TensorMeter() as meter:
        step = llama.fed(llama.trainer(program))
        step(0)
        meter.peak = 0
        loss = step(1)
    return Metered(step, loss, greatest(meter.peak / 1e6))


def load(folder: Path, **options: Any) -> Any:
    return LlamaForCausalLM.from_pretrained(folder, **MODEL_OPTIONS, **options).train()


class Part(nn.Module):
    """Some layers of a Llama, as one would write them by hand: with no mask, and with rotary tables made once."""

    def __init__(self, model: Any, length: int, layers: slice, *, first: bool, last: bool) -> None:
        super().__init__()
        self.embed = model.model.embed_tokens if first else nn.Identity()
        self.layers = model.model.layers[layers]
        self.norm, self.head = (model.model.norm, model.lm_head) if last else (nn.Identity(), nn.Identity())
        tables = model.model.rotary_emb(torch.empty(0), torch.arange(length)[None])
        self.tables = tuple(table.to(device()) for table in tables)
        self.to(device())

    def forward(self, x: Tensor) -> Any:
        x = self.embed(x)
        for layer in self.layers:
            x = layer(x, position_embeddings=self.tables)
        return self.head(self.norm(x))
