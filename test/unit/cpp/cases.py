"""Random arguments of ragged sizes for each C++ kernel. A case is a function of the build and a generator."""

from dataclasses import replace
from typing import get_args

import torch

from baton.device.tensors import offsets
from baton.layers.attention.base import AttentionShape
from baton_kernel.cpp.kernels import pack
from baton_kernel.quantized import as_floats
from baton_kernel.routing import Routing, Scoring
from unit.attention.dense import FP8, Step
from unit.kernels.cases import rope_table
from unit.kernels.quantized_cases import FOUR_BIT_KINDS, random_epilogue, random_quantized

WEIGHT_DTYPES = torch.bfloat16, torch.float16, torch.float32


def size(draw, most, least=1):
    """Sizes near those of vectors, tiles and panels are likelier than others."""
    edge = draw.choice([4, 6, 8, 12, 16, 32, 48, 64, 96, 192]) + draw.randint(-1, 1)
    return draw.choice([draw.randint(least, most), draw.randint(least, min(most, 8)), max(least, min(edge, most))])


def rows(draw, count, width):
    """Often a slice of wider rows, at an odd offset."""
    margin = draw.choice([0, 3])
    return torch.randn(count, width + margin)[:, margin:]


def maybe(draw, value):
    return draw.choice([value, None])


def weights(build, draw, *shape):
    return build.packed((torch.randn(shape) / shape[-1] ** 0.5).to(draw.choice(WEIGHT_DTYPES)))


def quantized(build, draw, *shape):
    weight = random_quantized(draw.choice([*FOUR_BIT_KINDS, "fp8"]), *shape, group_size=draw.choice([8, 32, 128]))
    scales, zeros = as_floats(weight.scales).to(draw.choice(WEIGHT_DTYPES)), weight.zeros
    weight = replace(
        weight, scales=scales, zeros=None if zeros is None else zeros.bfloat16(), panel_rows=build.panel_rows
    )
    for part in weight.panels:
        pack(part)
    return weight


def quantized_linear(build, draw):
    tokens, outputs, depth = draw.choice([1, size(draw, 220, 0)]), size(draw, 150), 8 * size(draw, 40)
    return rows(draw, tokens, depth), quantized(build, draw, outputs, depth), maybe(draw, torch.randn(outputs))


def packed_linear(build, draw):
    tokens, outputs, depth = size(draw, 220, 0), size(draw, 150), size(draw, 100)
    return rows(draw, tokens, depth), weights(build, draw, outputs, depth), maybe(draw, torch.randn(outputs))


def packed_embedding(build, draw):
    vocab = size(draw, 150)
    return torch.randint(vocab, (size(draw, 40, 0),), dtype=torch.int32), weights(build, draw, vocab, size(draw, 70))


def add_rms_norm(build, draw):
    shape = size(draw, 200, 0), size(draw, 200)
    return rows(draw, *shape), maybe(draw, rows(draw, *shape)), torch.randn(shape[1]), 1e-5


def silu_and_mul(build, draw):
    return (rows(draw, size(draw, 100, 0), 2 * size(draw, 100)).mul_(draw.choice([1, 50])),)


gelu_and_mul = silu_and_mul


def rope_and_cache(build, draw):
    tokens, kv_heads, dim, page_size = size(draw, 60), draw.randint(1, 3), 2 * size(draw, 40), draw.choice([1, 5, 16])
    qkv = rows(draw, tokens, kv_heads * (2 + draw.randint(1, 4)) * dim)
    table = rope_table(50, draw.choice([dim, 2 * draw.randint(1, dim // 2)]))
    pool = torch.zeros(1 + tokens // page_size, kv_heads, 3, 2, page_size, dim)
    slots = torch.randperm(len(pool) * page_size)[:tokens].where(torch.rand(tokens) < 0.9, -1)
    norms = (maybe(draw, torch.randn(dim)) for _ in "qk")
    return qkv, torch.randint(50, (tokens,)), table, *norms, 1e-6, *pool[:, :, 1].unbind(2), slots


def _attention(draw, most_queries):
    kv_heads, dim, window = draw.randint(1, 3), size(draw, 80), draw.choice([None, size(draw, 120)])
    cache_dtype = draw.choice([torch.float32, torch.float32, FP8])
    shape = AttentionShape(kv_heads * size(draw, 9), kv_heads, dim, torch.float32, cache_dtype, 2 / dim**0.5, window)
    spans = [(size(draw, 300, 0), size(draw, max(1, most_queries))) for _ in range(draw.randint(1, 3))]
    step = Step(shape, spans, draw.choice([1, 3, 16, 64]), firsts=maybe(draw, [draw.randint(0, n) for n, _ in spans]))
    sequences = step.sequences
    pages = *step.inputs, step.table, sequences.device_rows, sequences.device_lengths
    return (
        pages,
        torch.from_numpy(offsets(sequences.counts)),
        (shape.scale, window, sequences.device_firsts, None, maybe(draw, 3 * torch.randn(shape.heads))),
    )


def prefill_attention(build, draw):
    pages, starts, options = _attention(draw, 110)
    return *pages, starts, *options, 1 if options[1] else draw.choice([1, 1, 4, 7, 200])


def decode_attention(build, draw):
    pages, _, options = _attention(draw, 1)
    return *pages, *options


def route(build, draw):
    tokens, groups, each = size(draw, 70, 0), draw.choice([1, 4]), draw.randint(2, 20)
    kept, normalizes, is_shared = draw.randint(1, groups), *(draw.random() < 0.5 for _ in range(2))
    top_k = draw.randint(1, min(8, kept * each))
    routing = Routing(
        top_k, draw.choice(get_args(Scoring)), normalizes, 2.5, groups, kept, draw.randint(1, 2), is_shared
    )
    gate = maybe(draw, rows(draw, tokens, 1)) if is_shared else None
    bias, live = maybe(draw, torch.randn(groups * each) / 9), maybe(draw, torch.rand(tokens) < 0.8)
    return rows(draw, tokens, groups * each), bias, routing, gate, live


def run_experts(build, draw):
    tokens, experts, hidden, inner = size(draw, 250, 0), draw.randint(1, 6), size(draw, 70), size(draw, 50)
    make = draw.choice([weights, quantized])
    hidden, inner = (hidden, inner) if make is weights else (hidden + -hidden % 8, inner + -inner % 8)
    ids = torch.randint(-1, experts, (tokens, draw.randint(1, 3)), dtype=draw.choice([torch.int32, torch.int64]))
    x = rows(draw, tokens, hidden).masked_fill_((ids < 0).all(1, keepdim=True), torch.nan)
    matrices = make(build, draw, experts, 2 * inner, hidden), make(build, draw, experts, hidden, inner)
    return (
        x,
        ids,
        torch.rand(ids.shape).where(ids >= 0, torch.nan),
        *matrices,
        0,
        *[random_epilogue(experts, hidden, inner, x)] * draw.randint(0, 1),
    )


def _column(draw, batch, choices, dtype=torch.float32):
    return torch.tensor(draw.choices(choices, k=batch), dtype=dtype)


def _logits(draw):
    """Some have ties, and some a mask."""
    logits = rows(draw, size(draw, 12), size(draw, 3000)).mul_(draw.choice([0.3, 3])).add_(draw.choice([0, -30]))
    if draw.random() < 0.3:
        logits.round_()
    logits[:, 1:].masked_fill_(torch.rand(logits[:, 1:].shape) < draw.choice([0, 0.9]), -torch.inf)
    return logits


def sample(build, draw):
    batch = len(logits := _logits(draw))
    temperature, top_k = _column(draw, batch, [0, 0.3, 1, 2]), _column(draw, batch, [0, 0, 1, 5, 400], torch.int64)
    top_p, min_p = _column(draw, batch, [1, 1e-6, 0.437, 0.913]), _column(draw, batch, [0, 0, 0.1, 1])
    keys, positions = torch.randint(-(2**63), 2**63 - 1, (batch,)), torch.randint(10**6, (batch,))
    return logits, temperature, top_k, top_p, min_p, keys, positions, draw.random() < 0.8


def softmax_statistics(build, draw):
    batch, vocab = (logits := _logits(draw)).shape
    return logits, _column(draw, batch, [0.3, 1, 2]), torch.randint(vocab, (batch,))


def penalize(build, draw):
    batch, vocab = (logits := _logits(draw)).shape
    history = torch.randint(vocab, (5, 90), dtype=torch.int32)
    rows, lengths, prompts = (torch.randint(stop, (batch,)) for stop in (5, 91, 91))
    penalties = (_column(draw, batch, choices) for choices in ([0, 0.4], [0, -0.7], [1, 1.3]))
    return logits, history, rows, lengths, prompts, *penalties


CASES = {
    case: globals()[case]
    for case in (
        "quantized_linear",
        *("packed_linear", "packed_embedding", "add_rms_norm", "silu_and_mul", "gelu_and_mul", "rope_and_cache"),
        *("prefill_attention", "decode_attention", "route", "run_experts", "sample", "softmax_statistics", "penalize"),
    )
}
