"""Llama in three dimensions, with a schedule written by hand, a masked loss and parameter groups.

    dscc train examples/llama_3d.py --plan tp2pp2dp2zero1 --data rows.jsonl

The data is text, or rows of `input_ids` with a `loss_mask`. `--arg layers=32 --arg width=4096` makes it large.
"""

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

import dscc


def build_model(layers: int = 2, width: int = 64, vocab: int = 256) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=vocab,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=max(4, width // 128),
        num_key_value_heads=max(2, width // 512),
    )
    return LlamaForCausalLM(config)


def example_batch() -> dict[str, torch.Tensor]:
    ids = torch.arange(16).view(2, 8)
    return {"input_ids": ids, "loss_mask": torch.ones_like(ids)}


def loss(output, batch) -> torch.Tensor:
    """Written for unsharded logits and one batch. dscc keeps them sharded, and divides by the whole step's count."""
    logits, targets, mask = output.logits[:, :-1].float(), batch["input_ids"][:, 1:], batch["loss_mask"][:, 1:]
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return (losses * mask.flatten()).sum() / mask.sum()


def schedule(sch: dscc.Schedule) -> None:
    sch.shard_col("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    sch.shard_row("self_attn.o_proj", "mlp.down_proj")
    sch.shard_vocab("embed_tokens", "lm_head")
    sch.replace_attention()
    sch.checkpoint("layers.*")


def optimizer(named) -> torch.optim.Optimizer:
    """Each rank gets its own parameters, under their original names."""
    norms = [parameter for name, parameter in named if "norm" in name]
    others = [parameter for name, parameter in named if "norm" not in name]
    return torch.optim.AdamW([{"params": others, "weight_decay": 0.1}, {"params": norms, "weight_decay": 0.0}], lr=3e-4)
