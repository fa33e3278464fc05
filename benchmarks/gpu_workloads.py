"""The models of the GPU benchmark, the sizes of their steps, and their targets on an H100."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM


@dataclass(frozen=True)
class Targets:
    tokens_per_second: float | None = None
    speed_up: float | None = None
    """Over the fastest peer."""
    peak_share: float | None = None
    """Of the measured matmul peak."""
    memory_ratio: float | None = None
    """To the peak memory of the fastest peer."""


@dataclass(frozen=True)
class Workload:
    model_type: str
    config: Mapping[str, Any]
    rows: int
    """In a micro-batch: the most with which eager transformers should fit in 80 GB."""
    micro_batches: int
    targets: Targets
    length: int = 4096
    lora_rank: int | None = None
    dtype: torch.dtype = torch.bfloat16

    def build(self) -> Any:
        """The model without adapters, on the default device."""
        config = AutoConfig.for_model(self.model_type, use_cache=False, **self.config)
        options = {"experts_implementation": "grouped_mm"} if "num_local_experts" in self.config else {}
        return AutoModelForCausalLM.from_config(config, dtype=self.dtype, attn_implementation="sdpa", **options)

    @property
    def lora(self) -> dict[str, Any] | None:
        """The fields of peft's `LoraConfig`."""
        if self.lora_rank is None:
            return None
        targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
        return {"r": self.lora_rank, "lora_alpha": 2 * self.lora_rank, "target_modules": targets}

    @property
    def tokens(self) -> int:
        """The number of tokens in a step."""
        return self.micro_batches * self.rows * self.length

    @property
    def flops(self) -> float:
        """The FLOPs of a step's matmuls. Recomputation does not count, nor do the scores that causality masks."""
        return float(self.tokens * (self.layer_flops + self.head_flops) + self.attention_flops)

    @property
    def layer_flops(self) -> int:
        """Those of one token in all layers, without attention's scores."""
        config = self.config
        width, hidden, layers = config["hidden_size"], config["intermediate_size"], config["num_hidden_layers"]
        kv_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
        matrices = 2 * [(width, width), (width, kv_width)] + 3 * config.get("num_experts_per_tok", 1) * [
            (width, hidden)
        ]
        layer = sum(rows * columns for rows, columns in matrices) + width * config.get("num_local_experts", 0)
        adapters = (self.lora_rank or 0) * sum(map(sum, matrices))
        return int(layers * (self._weight_flops * layer + 6 * adapters))

    @property
    def head_flops(self) -> int:
        """Those of one token in the head."""
        return int(self._weight_flops * self.config["hidden_size"] * self.config["vocab_size"])

    @property
    def pair_flops(self) -> int:
        """Those of one query with one key, in all layers: two matmuls in forward and four in backward."""
        return int(12 * self.config["num_hidden_layers"] * self.config["hidden_size"])

    @property
    def _weight_flops(self) -> int:
        """A weight takes 2 FLOPs a token in forward, 2 for the input's gradient, and 2 for its own, if it trains."""
        return 6 if self.lora_rank is None else 4

    @property
    def attention_flops(self) -> float:
        """An average token reads half of its row."""
        return self.tokens * self.pair_flops * self.length / 2

    def tiny(self) -> "Workload":
        """The same kind of model, at a size for a rehearsal."""
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 96}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        return replace(self, config={**self.config, **sizes, **heads}, length=16, micro_batches=2)


_LLAMA_3 = {
    "vocab_size": 128_256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500_000.0,
    "rms_norm_eps": 1e-5,
}
_LLAMA_8B = _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32}
_LLAMA_1B = _LLAMA_3 | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
_MIXTRAL_1B = {
    "vocab_size": 32_000,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
WORKLOADS = {
    "lora-8b": Workload(
        "llama", _LLAMA_8B, rows=1, micro_batches=8, lora_rank=16, targets=Targets(tokens_per_second=12_473)
    ),
    "llama-1b": Workload(
        "llama", _LLAMA_1B, rows=2, micro_batches=4, targets=Targets(speed_up=1.2, peak_share=0.55, memory_ratio=0.6)
    ),
    "moe-1b": Workload("mixtral", _MIXTRAL_1B, rows=4, micro_batches=4, targets=Targets(speed_up=1.2)),
}
