"""The shapes of one rank's shard, written as a whole model of that size."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from baton.models.config import ModelConfig, read_config
from baton_kernel import Kernels, load_kernels
from benchmark.common.output import MIB, Json

PAGE_TOKENS = 16
DTYPE = torch.bfloat16
_RANKS = 8
_SHARD = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_hidden_layers": 8,
    "first_k_dense_replace": 0,  # as in 58 of the 61 layers
    "max_position_embeddings": 8192,
    "rope_theta": 10_000,
    "vocab_size": 129_280 // _RANKS,
    "hidden_size": 7168,
    "num_attention_heads": 128 // _RANKS,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 2048 // _RANKS,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
}
_TINY_SHARD = _SHARD | {
    "num_hidden_layers": 2,
    "vocab_size": 256,
    "hidden_size": 128,
    "num_attention_heads": 1,
    "q_lora_rank": 128,
    "kv_lora_rank": 64,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
}


@dataclass(frozen=True)
class ShardSetup:
    """The device, model configuration and batch sizes of a run."""

    device: torch.device
    keys: Json  # of config.json
    steps: tuple[tuple[int, int], ...]  # each a batch, and the tokens of each context
    attentions: tuple[tuple[int, int], ...]
    uncached_bytes: int  # caches take turns until this much is read, so that none stays in the L2 cache

    def config(self) -> ModelConfig:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(self.keys))
            return read_config(Path(folder))

    def kernels(self) -> Kernels:
        return load_kernels("triton" if self.device.type == "cuda" else "torch")

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=DTYPE, device=self.device)

    def scattered_table(self, batch: int, context_tokens: int) -> Tensor:
        return torch.randperm(batch * context_tokens // PAGE_TOKENS, dtype=torch.int32).view(batch, -1).to(self.device)

    def cache(self, table: Tensor) -> Tensor:
        """A random KV cache for one layer."""
        return self.randn(table.numel(), 1, PAGE_TOKENS, self.keys["kv_lora_rank"] + self.keys["qk_rope_head_dim"])


FULL = ShardSetup(
    torch.device("cuda", 0),
    _SHARD,
    steps=((1, 1024), (32, 1024), (128, 1024)),
    attentions=((1, 4096), (32, 1024), (128, 1024), (64, 4096)),
    uncached_bytes=200 * MIB,
)
TINY = ShardSetup(torch.device("cpu"), _TINY_SHARD, steps=((1, 32), (4, 32)), attentions=((2, 32),), uncached_bytes=1)
