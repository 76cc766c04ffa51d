"""A cost model of a prefill step of DeepSeek-V3.1 on 8 H200s, with DP attention and EP 8.

Nothing here was measured, but for DeepEP's published dispatch time. It shares nothing with the scheduler's estimate.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from baton.core.plan import Span

RANKS = 8
CONFIG: dict[str, Any] = {
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "vocab_size": 129_280,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "max_position_embeddings": 163_840,
    "rope_theta": 1e4,
}

_BYTES_PER_S, _FP8_FLOPS, _BF16_FLOPS = 4e12, 1e15, 6e14  # sustained, and so below the data sheet's

# Every rank reads its 99 GB of weights in every step.
STEP_S = 99e9 / _BYTES_PER_S
# The 20.4 G weights of a token's routed experts. They are spread evenly over the ranks, whichever has the token.
ROUTED_TOKEN_S = 2 * 20.4e9 / _FP8_FLOPS
# On its own rank: 15.2 G weights, and in each of 58 layers a dispatch (0.5 ms for 4,096) and a combine (twice that).
OWN_TOKEN_S = 2 * 15.2e9 / _FP8_FLOPS + 58 * 1.5e-3 / 4096
# A query and a key: 61 layers of 128 heads, of 192 + 128 dimensions.
PAIR_S = 2 * 61 * 128 * 320 / _BF16_FLOPS
# Each chunk expands the latents of all tokens before it into keys and values again.
CONTEXT_TOKEN_S = 2 * 61 * 512 * 128 * 256 / _BF16_FLOPS

SUMMARY = (
    f"{STEP_S * 1e3:.0f} ms a step; for a token, {OWN_TOKEN_S * 1e6:.0f} us on its rank and {ROUTED_TOKEN_S * 1e6:.0f} "
    f"us shared by all; {PAIR_S * 1e9:.1f} ns a query and key; {CONTEXT_TOKEN_S * 1e6:.1f} us a token before a chunk"
)


def own_s(start: int, length: int) -> float:
    """The part of a span's work for which the other ranks may have to wait."""
    return length * (OWN_TOKEN_S + (start + length / 2) * PAIR_S) + start * CONTEXT_TOKEN_S


def min_s(length: int) -> float:
    """The time that a prompt takes of all ranks, if steps were free and no rank ever waited."""
    return (own_s(0, length) + length * ROUTED_TOKEN_S) / RANKS


def step_s(ranks: Sequence[Sequence[Span]]) -> tuple[float, float]:
    """How long a step takes, and how much of that the average rank waits for the slowest."""
    own = [sum(own_s(span.start, span.length) for span in spans) for spans in ranks]
    routed_s = sum(span.length for spans in ranks for span in spans) * ROUTED_TOKEN_S / RANKS
    return STEP_S + routed_s + max(own), max(own) - fmean(own)
