"""GRPO: a sampler completes each prompt several times, and the policy moves towards the better of each group.

    torchrun --nproc-per-node 2 examples/grpo.py HuggingFaceTB/SmolLM2-135M prompts.txt --plan tp2 --out policy

The sampler is a transformers model on rank 0, which gets the policy's weights before each round. A completion's
advantage within its group is known before the step, so the rows can be divided in any way.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import dscc


class Grpo(nn.Module):
    def __init__(self, model: str, beta: float = 0.04, epsilon: float = 0.2) -> None:
        super().__init__()
        self.policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
        self.beta, self.epsilon = beta, epsilon

    def forward(self, input_ids: Tensor, completion_mask: Tensor, sampled: Tensor, advantages: Tensor) -> dict:
        """`sampled` has the log-probability that each token had when it was drawn."""
        log_probs, mask = next_log_probs(self.policy, input_ids), completion_mask[:, 1:]
        with torch.no_grad():
            reference = next_log_probs(self.reference, input_ids)

        def mean(values: Tensor) -> Tensor:
            return (values * mask).sum() / mask.sum()

        ratios = (log_probs - sampled[:, 1:]).exp()
        clipped = ratios.clamp(1 - self.epsilon, 1 + self.epsilon)
        gains = torch.minimum(ratios * advantages[:, None], clipped * advantages[:, None])
        kl = (reference - log_probs).exp() - (reference - log_probs) - 1
        return {"loss": mean(self.beta * kl - gains), "kl": mean(kl), "clipped": mean(ratios != clipped)}


def next_log_probs(model: nn.Module, ids: Tensor) -> Tensor:
    logits = model(input_ids=ids, use_cache=False).logits[:, :-1]
    return logits.float().log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)


def reward(completion: str) -> float:
    """A toy that favours varied words. Put a verifier or a reward model here."""
    return len(set(completion.split()))


@torch.no_grad()
def sample(sampler, tokenizer, prompts: list[str], group: int, new_tokens: int) -> dict[str, Tensor]:
    """`group` rows for each prompt, one after the other, padded on the right."""
    rows, masks, advantages = [], [], []
    for prompt in prompts:
        start = torch.tensor([tokenizer.encode(prompt)], device=sampler.device)
        unfiltered = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
        ids = sampler.generate(start, num_return_sequences=group, max_new_tokens=new_tokens, **unfiltered)
        completions = ids[:, start.size(1) :]
        ends = (completions == tokenizer.eos_token_id).long()
        before_end = ends.cumsum(1) - ends == 0
        rewards = torch.tensor([*map(reward, tokenizer.batch_decode(completions, skip_special_tokens=True))]).float()
        rows += ids
        masks += nn.functional.pad(before_end.long(), (start.size(1), 0))
        advantages.append((rewards - rewards.mean()) / (rewards.std() + 1e-4))
    ids = pad_sequence(rows, batch_first=True)
    batch = {
        "input_ids": ids,
        "completion_mask": pad_sequence(masks, batch_first=True),
        "sampled": nn.functional.pad(next_log_probs(sampler, ids), (1, 0)),
        "advantages": torch.cat(advantages),
    }
    return {key: x.cpu() for key, x in batch.items()}


def main(arguments: list[str] | None = None) -> list[dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a transformers name or folder")
    parser.add_argument("prompts", type=Path, help="a text file with a prompt on each line")
    parser.add_argument("--plan", default="zero3")
    parser.add_argument("--groups", type=int, default=4, help="the prompts of a round")
    parser.add_argument("--group", type=int, default=4, help="the completions of each, which are a micro-batch")
    parser.add_argument("--updates", type=int, default=2, help="the steps on each round's samples")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="bf16")
    parser.add_argument("--out", help="a folder for the trained policy")
    options = parser.parse_args(arguments)

    ids = torch.ones(2, 8, dtype=torch.long)
    example = {"input_ids": ids, "completion_mask": ids, "sampled": torch.zeros(2, 8), "advantages": torch.zeros(2)}
    program = dscc.compile(partial(Grpo, options.model), plan=options.plan, example=example, dtype=options.dtype)
    sizes = {"train_batch_size": options.groups * options.group, "train_micro_batch_size_per_gpu": options.group}
    engine = dscc.initialize(program, config=sizes | {"optimizer": {"type": "AdamW", "params": {"lr": options.lr}}})

    tokenizer, prompts = AutoTokenizer.from_pretrained(options.model), options.prompts.read_text("utf-8").splitlines()
    sampler = AutoModelForCausalLM.from_pretrained(options.model).to(engine.device) if engine.rank == 0 else None
    history = []
    for start in range(0, len(prompts) - options.groups + 1, options.groups):
        engine.stream_weights(sampler, module="policy")
        torch.manual_seed(start)
        own = prompts[start : start + options.groups]
        shared = [sample(sampler, tokenizer, own, options.group, options.new_tokens) if engine.rank == 0 else None]
        dist.broadcast_object_list(shared)
        # The rows of a group begin alike, so in one micro-batch they can share the work on their prompt.
        split = {key: x.split(options.group) for key, x in shared[0].items()}
        groups = [{key: x[index] for key, x in split.items()} for index in range(options.groups)]
        for _ in range(options.updates):
            loss = engine.train_batch(groups[engine.dp_rank :: engine.dp_size])
            history.append({"loss": loss.item(), **engine.metrics})
            if engine.rank == 0:
                print(f"step {engine.global_step}", *(f" {name} {value:.4f}" for name, value in history[-1].items()))
    if options.out:
        engine.export(options.out, module="policy")
    return history


if __name__ == "__main__":
    main()
