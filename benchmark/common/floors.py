"""Roofline floors: the least time that work can take, by its bytes and the bandwidth or its FLOPs and GEMM speed."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.models.config import ModelConfig
from baton.selftest.report import Hardware


@dataclass(frozen=True)
class ModelSizes:
    """The parameter and byte counts of a dense model. Norms and biases are too small to count."""

    config: ModelConfig
    dtype: str
    weight_dtype: str | None = None  # if it is another, as on a CPU

    @property
    def value_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def parameter_bytes(self) -> int:
        return 4 if (self.weight_dtype or self.dtype) == "float32" else 2

    @property
    def layer_parameters(self) -> int:
        config = self.config
        attention = 2 * (config.num_heads + config.num_kv_heads) * config.head_dim
        return config.num_layers * config.hidden_size * (attention + 3 * config.intermediate_size)

    @property
    def head_parameters(self) -> int:
        return self.config.vocab_size * self.config.hidden_size

    @property
    def weight_bytes(self) -> int:
        tables = 1 if self.config.tie_word_embeddings else 2
        return (self.layer_parameters + tables * self.head_parameters) * self.parameter_bytes

    @property
    def token_bytes(self) -> int:
        return 2 * self.config.num_layers * self.config.num_kv_heads * self.config.head_dim * self.value_bytes


@dataclass(frozen=True)
class WorkCounts:
    """The steps, tokens and attention of a workload, from which its floor follows."""

    steps: int  # each reads the weights once
    tokens: int  # run through the layers
    samples: int  # run through the head
    cache_tokens: int  # read from the cache or written to it
    attended_pairs: int  # of a query and a key


def prefill_work(tokens: int) -> WorkCounts:
    return WorkCounts(1, tokens, 1, tokens, tokens * (tokens + 1) // 2)


def decode_work(batch: int, context_tokens: int) -> WorkCounts:
    return WorkCounts(1, batch, batch, batch * context_tokens, batch * context_tokens)


def batch_work(prompt_tokens: Sequence[int], new_tokens: Sequence[int]) -> WorkCounts:
    """The work of a batch, as if all requests ran side by side from the first step."""
    requests = list(zip(prompt_tokens, new_tokens, strict=True))
    decode_reads = sum(sum(range(prompt + 1, prompt + new)) for prompt, new in requests)
    return WorkCounts(
        steps=max(new_tokens),
        tokens=sum(prompt + new - 1 for prompt, new in requests),
        samples=sum(new_tokens),
        cache_tokens=sum(prompt_tokens) + decode_reads,
        attended_pairs=sum(prefill_work(prompt).attended_pairs for prompt in prompt_tokens) + decode_reads,
    )


def floor_s(work: WorkCounts, sizes: ModelSizes, speeds: Hardware) -> float:
    config = sizes.config
    step_bytes = (sizes.layer_parameters + sizes.head_parameters) * sizes.parameter_bytes
    moved_bytes = work.steps * step_bytes + work.cache_tokens * sizes.token_bytes
    linear = work.tokens * sizes.layer_parameters + work.samples * sizes.head_parameters
    attention = work.attended_pairs * 2 * config.num_layers * config.num_heads * config.head_dim
    return max(moved_bytes / speeds.bytes_per_s, 2 * (linear + attention) / speeds.operations_per_s)
