"""The C++ kernels, with the signatures of their references. Each allocates its output, and the library checks the rest.

Activations are fp32, and the KV cache is fp32 or FP8.
"""

from typing import get_args

import torch
from torch import Tensor

from baton_kernel.cpp.library import Argument, call, empty
from baton_kernel.packed import Packed
from baton_kernel.prologue_epilogue import PLAIN_EXPERTS, ExpertEpilogue
from baton_kernel.quantized import Code, Quantized
from baton_kernel.routing import Routing, Scoring

_MAX_CHOICES = 4096  # of experts at once, which bounds their workspace


def pack(weight: Packed) -> None:
    """Packs a weight whose values are still plain, in place."""
    call("pack", weight.values, False)


def unpack(weight: Packed) -> None:
    call("pack", weight.values, True)


def packed_linear(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    call("linear", x, weight.values, bias, out := empty(x.shape[0], weight.shape[0]))
    return out


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    call("quantized_linear", x, *_parts(weight), bias, out := empty(x.shape[0], weight.shape[0]))
    return out


def _parts(weight: Quantized) -> tuple[Argument, ...]:
    stacked = (part if part is None or part.dim() == 3 else part[None] for part in (weight.factors, weight.groups))
    panels = weight.values.view(torch.float32), weight.scales, weight.zeros
    return *panels, *stacked, get_args(Code).index(weight.code), weight.group_size


def packed_embedding(tokens: Tensor, table: Packed) -> Tensor:
    call("embedding", tokens.int(), table.values, out := empty(len(tokens), table.shape[1]))
    return out


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    call("add_rms_norm", x, residual, weight, eps, out := empty(*x.shape))
    return out, x if residual is None else residual


def silu_and_mul(x: Tensor) -> Tensor:
    call("activate_and_mul", x, False, out := empty(x.shape[0], x.shape[1] // 2))
    return out


def gelu_and_mul(x: Tensor) -> Tensor:
    call("activate_and_mul", x, True, out := empty(x.shape[0], x.shape[1] // 2))
    return out


def rope_and_cache(
    qkv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
) -> Tensor:
    (tokens, width), (_, kv_heads, _, dim) = qkv.shape, k_cache.shape
    q = empty(tokens, width // dim - 2 * kv_heads, dim)
    call("rope_and_cache", qkv, positions, cos_sin, q_norm, k_norm, eps, k_cache, v_cache, slots, q)
    return q


def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    scale: float,
    window: int | None = None,
    firsts: Tensor | None = None,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    out = empty(*q.shape) if out is None else out
    call("decode_attention", q, k_cache, v_cache, table, rows, lengths, scale, window or 0, firsts, out, sinks)
    return out


def prefill_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    scale: float,
    window: int | None = None,
    firsts: Tensor | None = None,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    block: int = 1,
) -> Tensor:
    out = empty(*q.shape) if out is None else out
    call(
        "prefill_attention",
        q,
        k_cache,
        v_cache,
        table,
        rows,
        lengths,
        query_starts,
        scale,
        window or 0,
        firsts,
        out,
        sinks,
        block,
    )
    return out


def route(
    logits: Tensor, bias: Tensor | None, routing: Routing, shared_gate: Tensor | None = None, live: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    shape = len(logits), routing.top_k + routing.shared
    ids, weights = empty(*shape, dtype=torch.int64), empty(*shape)
    scoring = routing.top_k, get_args(Scoring).index(routing.scoring), routing.normalize, routing.scale
    groups = routing.groups, routing.top_groups, routing.group_best
    call("route", logits, bias, *scoring, *groups, routing.shared, shared_gate, live, ids, weights)
    return ids, weights


def run_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Packed | Quantized,
    down: Packed | Quantized,
    load: float = 0,
    epilogue: ExpertEpilogue = PLAIN_EXPERTS,
) -> Tensor:
    out, step = empty(*x.shape), max(1, _MAX_CHOICES // ids.shape[1])
    for part in (slice(first, first + step) for first in range(0, len(x), step)):
        chosen = ids[part].long()
        both = _expert_linear(x[part], chosen, gate_up, epilogue.gate_up_bias)
        if epilogue.swiglu is None:
            activated = silu_and_mul(both)
        else:
            call("clamped_swiglu", both, *epilogue.swiglu, activated := empty(len(both), down.shape[2]))
        call(
            "sum_choices", _expert_linear(activated, chosen, down, epilogue.down_bias), chosen, weights[part], out[part]
        )
    return out


def _expert_linear(x: Tensor, ids: Tensor, weight: Packed | Quantized, bias: Tensor | None) -> Tensor:
    out = empty(ids.numel(), weight.shape[1])
    if isinstance(weight, Packed):
        call("expert_linear", x, ids, weight.values, bias, out)
    else:
        call("quantized_experts", x, ids, *_parts(weight), bias, out)
    return out


def penalize(
    logits: Tensor,
    history: Tensor,
    rows: Tensor,
    lengths: Tensor,
    prompt_lengths: Tensor,
    frequency: Tensor,
    presence: Tensor,
    repetition: Tensor,
) -> Tensor:
    out = empty(*logits.shape)
    call("penalize", logits, history, rows, lengths, prompt_lengths, frequency, presence, repetition, out)
    return out


def softmax_statistics(logits: Tensor, temperature: Tensor, tokens: Tensor) -> Tensor:
    call("softmax_statistics", logits, temperature, tokens, out := empty(len(logits), 3))
    return out


def sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    keys: Tensor,
    positions: Tensor,
    truncate: bool,
) -> Tensor:
    out = empty(len(logits), dtype=torch.int64)
    call("sample", logits, temperature, top_k, top_p, min_p, keys, positions, truncate, out)
    return out
