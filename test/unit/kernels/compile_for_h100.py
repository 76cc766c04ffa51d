"""Compiles the `usual` or the `varied` calls for an H100, and prints what came out as JSON.

The usual ones reach every kernel. The varied ones take three times as long, and belong to the integration stage.
"""

import json
import sys
from dataclasses import replace
from unittest.mock import patch

import torch

from baton.core.arithmetic import cdiv
from baton.layers.attention.sparse import swapped_in
from baton_kernel import load_kernels
from baton_kernel.fp8 import Fp8
from baton_kernel.fp8_linear.fused import fp8_linear
from baton_kernel.paged_field import PagedField, Places
from baton_kernel.pdl import set_pdl
from baton_kernel.project.tiles import tiles_for
from baton_kernel.prologue_epilogue import RmsNorm
from baton_kernel.quantized_linear.fused import quantized_linear
from baton_kernel.rotate_heads.reference import HeadNorm, Rope
from baton_kernel.route.fused import route
from baton_kernel.run_experts import deep_gemm
from baton_kernel.run_experts.fused import run_experts
from baton_kernel.run_masked_experts.fused import run_masked_experts
from baton_kernel.sparse_attention.reference import KeySet
from baton_kernel.stream_weights.reference import HyperConnection
from baton_kernel.swap_in.reference import HotBuffer
from support.gpus import GPUS
from unit.kernels.absent_gpu import absent_gpu, describe
from unit.kernels.moe_cases import ROUTERS
from unit.kernels.quantized_cases import FOUR_BIT_KINDS, GROUP_SIZES, random_epilogue, random_quantized

FP8 = torch.float8_e4m3fn
BATCHES = (1, 2, 7, 16, 300)
EXPERTS, TOP_K, HIDDEN = 16, 8, 7168


def vector(size, dtype=torch.int64):
    """A slice of a packed buffer, whose alignment changes with its size."""
    return torch.zeros(2 * size, dtype=dtype)[size:]


def caches(dtype, kv_heads, page_size, head_dim):
    return torch.empty(2, kv_heads, 3, 2, page_size, head_dim, dtype=dtype)[:, :, 1].unbind(2)


def attention(kernels, n, dtype, q_heads, kv_heads, page_size, head_dim, cache_dtype=None, window=None, firsts=None):
    q = torch.empty(n, q_heads, head_dim, dtype=dtype)
    table = torch.empty(n, 16 * n + n % 2, dtype=torch.int32)
    paged = (q, *caches(cache_dtype or dtype, kv_heads, page_size, head_dim), table, vector(n), vector(n))
    kernels.decode_attention(*paged, 0.1, window, firsts)
    kernels.prefill_attention(*paged, vector(n + 1), 0.1, window, firsts)


def attention_by_blocks(kernels):
    q, table = torch.empty(64, 16, 128, dtype=torch.bfloat16), torch.empty(2, 32, dtype=torch.int32)
    kernels.prefill_attention(q, *caches(q.dtype, 4, 32, 128), table, vector(2), vector(2), vector(3), 0.1, block=32)


def rope(kernels, n, q_heads, kv_heads, page_size, head_dim, norm_dtype, rotary_dim, cache_dtype=torch.bfloat16):
    qkv = torch.empty(n, (q_heads + 2 * kv_heads) * head_dim, dtype=torch.bfloat16)
    norm = norm_dtype and torch.empty(head_dim, dtype=norm_dtype)
    k_cache, v_cache = caches(cache_dtype, kv_heads, page_size, head_dim)
    kernels.rope_and_cache(qkv, vector(n), torch.empty(8, rotary_dim), norm, norm, 1e-6, k_cache, v_cache, vector(n))


def latent_rope(kernels, n, heads, cache_dtype, interleaved):
    q, kv = torch.empty(n, heads, 192, dtype=torch.bfloat16), torch.empty(n, 2112, dtype=torch.bfloat16)[:, 1536:]
    latents, norm = caches(cache_dtype, 1, 16, 576)[0], q.new_empty(512)
    kernels.latent_rope_and_cache(q, kv, vector(n), torch.empty(8, 64), norm, 1e-6, interleaved, latents, vector(n))


def latent_decode(kernels, n, heads, cache_dtype, firsts=None, page_size=16):
    q = torch.empty(n, heads, 192, dtype=torch.bfloat16)
    q_latent, table = q.new_empty(heads, n, 512).transpose(0, 1), torch.empty(n, 16 * n + n % 2, dtype=torch.int32)
    latents = caches(cache_dtype, 1, page_size, 576)[0]
    kernels.latent_decode(q_latent, q[..., 128:], latents, table, vector(n), vector(n), 0.1, firsts)


def latent_prefill(kernels, n):
    q = torch.empty(n, 128, 192, dtype=torch.bfloat16)
    keys, out = (q.new_empty(n, 128, 256), q.new_empty(n, 576)[:, 512:]), q.new_empty(n, 128, 128)
    kernels.latent_expand(caches(q.dtype, 1, 16, 576)[0], vector(n), vector(n), q.new_empty(128, 256, 512), 128)
    kernels.latent_prefill(q, *keys, vector(7 * n).view(7, n), n, 0.1, out, torch.empty(n, 128))


def usual_shapes(kernels, n):
    x = torch.empty(n, 4096, dtype=torch.bfloat16)
    for residual in (None, x):
        kernels.add_rms_norm(x, residual, x.new_empty(4096), 1e-6)
    kernels.silu_and_mul(x.new_empty(n, 2 * 14336))
    rope(kernels, n, 32, 8, 16, 128, torch.bfloat16, 128)
    latent_rope(kernels, n, 128, torch.bfloat16, interleaved=True)
    latent_decode(kernels, n, 16, torch.bfloat16)
    latent_prefill(kernels, n)
    attention(kernels, n, torch.bfloat16, 32, 8, 16, 128)
    floats, integers, logits = vector(n, torch.float32), vector(n), x.new_empty(n, 151936)
    for truncate in (False, True):
        kernels.sample(logits, floats, integers, floats, floats, integers, integers, truncate)
    kernels.penalize(logits, torch.empty(n, 16 * n + n % 2, dtype=torch.int32), *[integers] * 3, *[floats] * 3)
    kernels.softmax_statistics(logits, floats, integers)
    memory = vector(n, torch.uint8)
    kernels.copy_pieces(memory, memory, vector(3 * n).view(n, 3), 1000 * n)


def unusual_shapes(kernels):
    rope(kernels, 2, 9, 3, 6, 80, None, 80)
    rope(kernels, 2, 16, 2, 16, 256, torch.float32, 64, FP8)
    latent_rope(kernels, 2, 16, FP8, interleaved=False)
    kernels.gelu_and_mul(torch.empty(2, 2 * 1000, dtype=torch.bfloat16))
    attention(kernels, 2, torch.bfloat16, 9, 3, 6, 80)
    attention(kernels, 2, torch.bfloat16, 14, 2, 1, 256)
    attention(kernels, 2, torch.float32, 14, 2, 16, 256)
    attention_by_blocks(kernels)


def wide_shapes(kernels):
    """Those that fill an SM: Gemma 3's windows, FP8 caches and DeepSeek-V3's heads."""
    attention(kernels, 2, torch.bfloat16, 16, 8, 16, 256, window=1024)
    attention(kernels, 2, torch.bfloat16, 16, 2, 16, 256, FP8)
    for page_size in (16, 64):
        latent_decode(kernels, 2, 128, torch.bfloat16, page_size=page_size)
        latent_decode(kernels, 2, 128, FP8, page_size=page_size)


def from_first_positions(kernels, n):
    attention(kernels, n, torch.bfloat16, 32, 8, 16, 128, firsts=vector(n))
    attention(kernels, n, torch.bfloat16, 32, 8, 16, 128, window=1024, firsts=vector(n))
    latent_decode(kernels, n, 128, torch.bfloat16, firsts=vector(n))


def paged_field(n, dim, dtype=torch.bfloat16, ratio=1):
    cache = torch.empty(2, 3, cdiv(32, ratio), dim, dtype=dtype)[:, 1]
    return PagedField(cache, torch.empty(n, 128 * n + n % 2, dtype=torch.int32), 32, ratio)


def through_hot_buffer(kernels, keys, places, slots):
    rows, (*_, dim) = len(places.rows), keys.field.cache.shape
    numbers, ages = (vector(rows * slots, torch.int32).view(rows, slots) for _ in range(2))
    buffer = HotBuffer(keys.field.cache.new_empty(rows, slots, dim), numbers, ages, vector(2 * rows).view(rows, 2))
    return swapped_in(kernels, keys, places, buffer)


def chosen_latents(kernels, n, heads, dtype, has_gaps=False):
    """GLM-5's attention."""
    places, keys = Places(vector(n), vector(n), vector(n) if has_gaps else None), paged_field(n, 128, dtype)
    rope, norm = Rope(torch.empty(8, 64), 0, True), HeadNorm(1e-6, matrix(128), matrix(128))
    kernels.rotate_heads(matrix(n, 1, 128), places, rope, norm, keys)
    chosen = kernels.top_k(kernels.index_scores(matrix(n, 32, 128), matrix(n, 32), places, keys), places, keys, 2048)
    queries = matrix(heads, n, 512).transpose(0, 1), matrix(n, heads, 64)
    latents = KeySet(paged_field(n, 576, dtype), chosen)
    for keys in (latents, through_hot_buffer(kernels, latents, places, 4096)):
        kernels.sparse_attention(*queries, places, 0.1, None, keys)


def compressed_keys(kernels, n, heads, dtype):
    """DeepSeek-V4's attention."""
    places, recent = Places(vector(n), vector(n)), KeySet(paged_field(n, 512, dtype), window=128)
    for ratio, chosen in ((4, torch.empty(n, 512, dtype=torch.int32)), (128, None)):
        compressed = KeySet(paged_field(n, 512, dtype, ratio), chosen)
        kernels.sparse_attention(matrix(n, heads, 512), None, places, 0.1, torch.empty(heads), recent, compressed)
        if chosen is not None:
            sets = (
                through_hot_buffer(kernels, recent, places, 144),
                through_hot_buffer(kernels, compressed, places, 1024),
            )
            kernels.sparse_attention(matrix(n, heads, 512), None, places, 0.1, torch.empty(heads), *sets)


def sparse_layers(kernels, n):
    chosen_latents(kernels, n, 64, torch.bfloat16)
    fields = [paged_field(n, 512)] * 4
    kernels.compress(matrix(n, 4, 512), torch.empty(4, 1024), Places(vector(n), vector(n)), fields)
    streams = matrix(n, 4 * 4096)
    connection = HyperConnection(torch.empty(24, 4 * 4096), torch.empty(24), torch.empty(3), 4, 1e-6, 1e-6, 20)
    weights = kernels.stream_weights(streams, connection)
    kernels.mix_streams(streams, weights[:, 8:].unflatten(1, (4, 4)), matrix(n, 4096), weights[:, 4:8])


def other_sparse_shapes(kernels, n):
    chosen_latents(kernels, n, 8, FP8, has_gaps=True)
    compressed_keys(kernels, n, 64, torch.bfloat16)


def delta_layer(kernels, n, dtype, state_dtype, key_heads=16, value_heads=32, key_dim=128, value_dim=128):
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    projected = torch.empty(n, channels + value_heads * (value_dim + 2), dtype=dtype)
    x, gate, a, b = projected.split([channels, value_heads * value_dim, value_heads, value_heads], dim=1)
    table, rows, starts = torch.empty(n, 16 * n + n % 2, dtype=torch.int32), vector(n), vector(n + 1)
    pool = torch.empty(2, 768 * key_dim, dtype=state_dtype)

    conv = (x, x.new_empty(channels, 4), pool.view(dtype), table, vector(channels, torch.int32), rows)
    qkv = kernels.causal_conv(*conv, starts)
    paged = (pool, table, vector(value_heads, torch.int32), rows)
    delta = (qkv, a, b, torch.empty(value_heads), torch.empty(value_heads), *paged, key_heads, key_dim)
    kernels.gated_rms_norm(kernels.delta_prefill(*delta, starts, 4096), gate, x.new_empty(value_dim), 1e-6)
    for longest in (1, 4):
        kernels.causal_conv_runs(*conv, longest, n % 2 == 0)
        kernels.delta_runs(*delta, longest, n % 2 == 0)


def matrix(*shape, block=None, dtype=torch.bfloat16, kind=None):
    if kind is not None:
        with torch.device("meta"):
            return random_quantized(kind, *shape, group_size=GROUP_SIZES[kind], device="meta")
    if block is None:
        return torch.empty(shape, dtype=dtype)
    scales = torch.empty(*shape[:-2], cdiv(shape[-2], block[0]), cdiv(shape[-1], block[1]))
    return Fp8(torch.empty(shape, dtype=torch.float8_e4m3fn), scales, block)


def routers(n):
    for experts, routing, has_bias in ROUTERS.values():
        route(matrix(n, experts), torch.empty(experts) if has_bias else None, routing)
    route(matrix(n, experts), None, replace(routing, shared=True), matrix(n, 8)[:, :1], vector(n, torch.bool))


def experts(x, inner=2048, kernel=run_experts, **weights):
    n, hidden = x.shape
    ids, shares = (vector(n * TOP_K, dtype).view(n, TOP_K) for dtype in (torch.int64, torch.float32))
    gate_up, down = matrix(EXPERTS, 2 * inner, hidden, **weights), matrix(EXPERTS, hidden, inner, **weights)
    kernel(x, ids, shares, gate_up, down, n * TOP_K / EXPERTS)


def masked(n, **weights):
    x, counts = matrix(EXPERTS, 4 * n, HIDDEN, block=(1, 128)), vector(EXPERTS, torch.int32)
    gate_up, down = matrix(EXPERTS, 4096, HIDDEN, **weights), matrix(EXPERTS, HIDDEN, 2048, **weights)
    run_masked_experts(Fp8(x.values, x.scales.mT.contiguous().mT, x.block), counts, gate_up, down, n)


def around_deep_gemm(n):
    with patch.object(deep_gemm, "library"):
        experts(matrix(n, HIDDEN, block=(1, 128)), kernel=deep_gemm.run_experts, block=(128, 128))


def linear(n):
    for norm in (None, RmsNorm(matrix(HIDDEN), 1e-6)):
        fp8_linear(matrix(n, HIDDEN + 64)[:, :HIDDEN], matrix(2112, HIDDEN, block=(128, 128)), None, norm)


def with_every_format(n):
    """The experts of gpt-oss at TP 4, whose rows are ragged and poorly aligned, and a dense GEMM of each format."""
    x, choices = matrix(n, 2880), (vector(n * TOP_K, dtype).view(n, TOP_K) for dtype in (torch.int64, torch.float32))
    stacks = matrix(EXPERTS, 1440, 2880, kind="mxfp4"), matrix(EXPERTS, 2880, 720, kind="mxfp4")
    run_experts(x, *choices, *stacks, n * TOP_K / EXPERTS, random_epilogue(EXPERTS, 2880, 720, x))
    for kind in FOUR_BIT_KINDS:
        quantized_linear(matrix(n, HIDDEN), matrix(4096, HIDDEN, kind=kind), None)
    for kind in ("nvfp4", "act-order"):
        experts(matrix(n, HIDDEN), kind=kind)
    experts(matrix(n, HIDDEN), block=(1, 128))
    fp8_linear(matrix(n, HIDDEN), matrix(4096, HIDDEN, block=(1, 128)), None)


def each_moe_kernel():
    experts_count, routing, _ = next(iter(ROUTERS.values()))
    route(matrix(1, experts_count), None, routing)
    experts(matrix(17, HIDDEN), block=(128, 128))
    around_deep_gemm(129)
    linear(17)


def unusual_gemms(n):
    experts(matrix(n, 2048), inner=96, block=(32, 32))
    experts(matrix(n, 72, dtype=torch.float32), inner=40, dtype=torch.float32)
    fp8_linear(matrix(n, 1000), matrix(100, 1000, block=(4, 64)), matrix(100))


# Each call, with batches that must share their compiled kernels: the first and the last of a range among them.
REGIMES = {
    "route": (routers, [1, 2, 16, 301]),
    "bf16, few": (lambda n: experts(matrix(n, HIDDEN)), [1, 2, 7, 16]),
    "bf16, some": (lambda n: experts(matrix(n, HIDDEN)), [17, 32, 128]),
    "bf16, many": (lambda n: experts(matrix(n, HIDDEN)), [129, 1024]),
    "fp8, few": (lambda n: experts(matrix(n, HIDDEN), inner=256, block=(128, 128)), [1, 2, 7, 16]),
    "fp8, many": (lambda n: experts(matrix(n, HIDDEN), block=(128, 128)), [17, 128, 129, 1024]),
    "fp8, masked few": (lambda n: masked(n, block=(128, 128)), [1, 8]),
    "fp8, masked many": (lambda n: masked(n, block=(128, 128)), [9, 129]),
    "bf16, masked": (masked, [9, 129]),
    "around DeepGEMM": (around_deep_gemm, [129, 1024]),
    "fp8, linear many": (linear, [33, 64, 4099]),
    "fp8, linear some": (linear, [17, 32]),
    "fp8, linear few": (linear, [5, 7, 16]),
    "bf16, linear few": (linear, [1, 2, 4]),
    "formats, few": (with_every_format, [1, 2, 4]),
    "formats, some": (with_every_format, [5, 7, 16]),
    "formats, many": (with_every_format, [33, 128, 129, 1024]),
    "unusual, few": (unusual_gemms, [1]),
    "unusual, many": (unusual_gemms, [300]),
}


def project(kernels, tokens, rows, depth, block=None, activation=None, gain=None, tiles=slice(None)):
    x, weight, norm = matrix(tokens, depth), matrix(rows, depth, block=block), gain and matrix(depth, dtype=gain)
    for tile in tiles_for(tokens, rows, depth, block and block[1], GPUS["sm_90"])[tiles]:
        kernels.project(x, x, gain and RmsNorm(norm, 1e-6), weight, None, activation, tile)


def with_pdl(call, *args):
    set_pdl(True)
    call(*args)
    set_pdl(False)


def decode_layer(kernels, n):
    for tokens in (1, min(16, n + 1)):
        project(kernels, tokens, 28672, 4096, activation="silu", gain=torch.bfloat16, tiles=slice(1))
    kernels.silu_and_mul(matrix(n, 2 * 14336))
    rope(kernels, n, 32, 8, 16, 128, None, 128)
    table, indices = torch.empty(n, 16, dtype=torch.int32), vector(n)
    kernels.decode_attention(matrix(n, 32, 128), *caches(torch.bfloat16, 8, 16, 128), table, indices, indices, 0.1)


def every_tile(kernels):
    for tokens in (1, 4, 32, 64, 128):
        project(kernels, tokens, 4096, 14336)
        project(kernels, tokens, 28672, 4096, activation="silu", gain=torch.bfloat16)
        project(kernels, tokens, 1024, 3072)
        project(kernels, tokens, 13824, 1152, activation="gelu", gain=torch.float32)
        project(kernels, tokens, 4608, 7168, (128, 128), "silu", torch.bfloat16)
        project(kernels, tokens, 12288, 1536, (64, 128))


def usual(kernels, launched_by):
    return {
        "dense": [launched_by(usual_shapes, kernels, n) for n in BATCHES],
        "delta": [launched_by(delta_layer, kernels, n, torch.bfloat16, torch.float32) for n in BATCHES],
        "sparse": [launched_by(sparse_layers, kernels, n) for n in BATCHES],
        "moe": [launched_by(each_moe_kernel)],
        "pdl": [launched_by(with_pdl, decode_layer, kernels, n) for n in BATCHES],
    }


def varied(kernels, launched_by):
    return {
        "unusual": launched_by(unusual_shapes, kernels),
        "wide": launched_by(wide_shapes, kernels),
        "firsts": [launched_by(from_first_positions, kernels, n) for n in BATCHES],
        "sparse": [launched_by(other_sparse_shapes, kernels, n) for n in BATCHES],
        "bf16_state": launched_by(delta_layer, kernels, 2, torch.bfloat16, torch.bfloat16),
        "fp32_delta": launched_by(delta_layer, kernels, 2, torch.float32, torch.float32, 2, 4, 16, 8),
        "tiles": launched_by(with_pdl, every_tile, kernels),
        "moe": {name: [launched_by(call, n) for n in batches] for name, (call, batches) in REGIMES.items()},
    }


def main(calls):
    with absent_gpu("sm_90") as gpu:

        def launched_by(call, *args):
            gpu.tried.clear()
            call(*args)
            return [describe(kernel) for kernel in gpu.tried]

        print(json.dumps({"usual": usual, "varied": varied}[calls](load_kernels("triton"), launched_by)))


if __name__ == "__main__":
    main(sys.argv[1])
