"""Direct preference optimisation: a policy and its frozen reference in one module, under any plan.

    torchrun --nproc-per-node 2 examples/dpo.py HuggingFaceTB/SmolLM2-135M pairs.jsonl --plan tp2 --out policy

Each line of the data has the texts `prompt`, `chosen` and `rejected`. A row of a batch is a pair, so the two answers
stay together however a step is divided.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import dscc


class Preferences(nn.Module):
    def __init__(self, model: str, beta: float = 0.1) -> None:
        super().__init__()
        self.policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
        self.beta = beta

    def forward(self, input_ids: Tensor, answer_mask: Tensor) -> dict[str, Tensor]:
        """Both are `[pairs, 2, length]`, with the chosen answer first."""
        ids, mask = input_ids.flatten(0, 1), answer_mask.flatten(0, 1)
        with torch.no_grad():
            reference = answer_log_probs(self.reference, ids, mask)
        rewards = self.beta * (answer_log_probs(self.policy, ids, mask) - reference)
        chosen, rejected = rewards.view(input_ids.shape[:2]).unbind(1)
        margins = chosen - rejected
        return {
            "loss": -F.logsigmoid(margins).mean(),
            "margin": margins.mean(),
            "accuracy": (margins > 0).float().mean(),
        }


def answer_log_probs(model: nn.Module, ids: Tensor, mask: Tensor) -> Tensor:
    logits = model(input_ids=ids, use_cache=False).logits[:, :-1]
    log_probs = logits.float().log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)
    return (log_probs * mask[:, 1:]).sum(-1)


def collate(tokenizer, pairs: list[dict[str, str]]) -> dict[str, Tensor]:
    """Padded on the right, where a causal model needs no attention mask."""
    ids, masks = [], []
    for pair in pairs:
        prompt = tokenizer.encode(pair["prompt"])
        for text in (pair["chosen"], pair["rejected"]):
            answer = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
            ids.append(torch.tensor(prompt + answer))
            masks.append(torch.tensor([0] * len(prompt) + [1] * len(answer)))
    columns = {"input_ids": ids, "answer_mask": masks}
    return {key: pad_sequence(rows, batch_first=True).unflatten(0, (-1, 2)) for key, rows in columns.items()}


def main(arguments: list[str] | None = None) -> list[dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a transformers name or folder")
    parser.add_argument("data", type=Path, help="a JSON Lines file")
    parser.add_argument("--plan", default="zero3")
    parser.add_argument("--batch", type=int, default=8, help="the pairs of a step")
    parser.add_argument("--micro-batch", type=int, default=2)
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--lora", type=int, metavar="RANK", help="train adapters of the policy")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="bf16")
    parser.add_argument("--out", help="a folder for the trained policy")
    options = parser.parse_args(arguments)

    pairs = [json.loads(line) for line in options.data.read_text(encoding="utf-8").splitlines()]
    batch_of = partial(collate, AutoTokenizer.from_pretrained(options.model))
    program = dscc.compile(
        partial(Preferences, options.model),
        plan=options.plan,
        example=batch_of(pairs[:2]),
        dtype=options.dtype,
        lora=options.lora and {"r": options.lora},
    )
    sizes = {"train_batch_size": options.batch, "train_micro_batch_size_per_gpu": options.micro_batch}
    engine = dscc.initialize(program, config=sizes | {"optimizer": {"type": "AdamW", "params": {"lr": options.lr}}})

    history = []
    for start in range(0, len(pairs) - options.batch + 1, options.batch):
        own = pairs[start : start + options.batch][engine.dp_rank :: engine.dp_size]
        parts = (own[first : first + options.micro_batch] for first in range(0, len(own), options.micro_batch))
        loss = engine.train_batch(map(batch_of, parts))
        history.append({"loss": loss.item(), **engine.metrics})
        if engine.rank == 0:
            print(f"step {engine.global_step}", *(f" {name} {value:.4f}" for name, value in history[-1].items()))
    if options.out:
        engine.export(options.out, module="policy")
    return history


if __name__ == "__main__":
    main()
