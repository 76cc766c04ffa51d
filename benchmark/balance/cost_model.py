"""A cost model of Llama-3.1-70B in FP8 on two H100s, with a bf16 KV cache.

Nothing here was measured, and it shares nothing with the policy's estimates. A step costs the sum of its parts.

To save time, a simulated token may stand for a `scale` of real ones. A step with streams then stands for that many real
steps, among which its prompt tokens are spread.
"""

import math
from dataclasses import dataclass

from baton.core.config import SchedulerConfig
from baton.core.kv_cache.layout import CacheField, KVCacheGroup, KVCacheLayout
from baton.core.plan import Plan
from benchmark.common.fleet import Hardware

_BYTES_PER_S, _FP8_FLOPS, _BF16_FLOPS = 2 * 2.8e12, 2 * 1e15, 2 * 6e14  # sustained, and so below the data sheet's
_LINK_BYTES_PER_S = 40e9  # 400 Gb/s
_TOKEN_BYTES = 80 * 8 * 128 * 2 * 2
_PAGE_TOKENS = 64

STEP_S = 70e9 / _BYTES_PER_S  # reading the weights
TOKEN_S = 2 * 70e9 / _FP8_FLOPS
PAIR_S = 4 * 80 * 8192 / _BF16_FLOPS  # a prompt's query and a key
CONTEXT_TOKEN_S = _TOKEN_BYTES / _BYTES_PER_S  # reading its KV cache, for each span that attends to it
POOL_TOKENS = 225_000
CHUNK_TOKENS = 8192

SUMMARY = (
    f"a step takes {STEP_S * 1e3:.1f} ms, {TOKEN_S * 1e6:.0f} us for each token, {CONTEXT_TOKEN_S * 1e9:.0f} ns for "
    f"each token of context, and {PAIR_S * 1e9:.1f} ns for each query and key of a prompt; a pool holds "
    f"{POOL_TOKENS:,} tokens, and a link moves {_LINK_BYTES_PER_S / 1e9:.0f} GB/s"
)


@dataclass(frozen=True)
class Model:
    """The cost model at one scale."""

    scale: int

    @property
    def page_size(self) -> int:
        return max(1, _PAGE_TOKENS // self.scale)

    def hardware(self) -> Hardware:
        field = CacheField("kv", (0,), (0,), 1, self.scale * _TOKEN_BYTES)
        layout = KVCacheLayout(self.page_size, (KVCacheGroup("full", (field,)),))
        return Hardware(layout, self.step_s, _LINK_BYTES_PER_S)

    def config(self, mixed_chunk_tokens: int | None = None) -> SchedulerConfig:
        """`mixed_chunk_tokens` is for a worker whose steps nearly all have streams, and so stand for several."""
        pool, defaults = POOL_TOKENS // self.scale, SchedulerConfig
        return SchedulerConfig(
            capacity_blocks=pool // self.page_size,
            vocab_size=128_256,
            context_length=pool - 2 * self.page_size,
            chunk_tokens=mixed_chunk_tokens or CHUNK_TOKENS // self.scale,
            depth=2 if self.scale == 1 else 1,  # a second step in flight would hold a request up for `scale` real ones
            attention_tokens=TOKEN_S / PAIR_S / self.scale,
            headroom_tokens=defaults.headroom_tokens // self.scale,
        )

    def step_s(self, plan: Plan) -> float:
        scale, tokens, context, pairs, has_streams = self.scale, 0, 0, 0.0, False
        for span in plan.spans:
            tokens += span.length
            if span.length == 1:
                context += span.start * scale
                has_streams = True
            else:
                context += span.start
                pairs += span.length * (span.start + span.length / 2)
        steps = scale if has_streams else math.ceil(tokens * scale / CHUNK_TOKENS)
        return steps * STEP_S + scale * (tokens * TOKEN_S + context * CONTEXT_TOKEN_S + scale * pairs * PAIR_S)
