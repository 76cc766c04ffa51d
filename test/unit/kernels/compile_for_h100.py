"""Compiles the fused kernels for an H100 without one.

The real wrappers are called on CPU tensors, under a driver that names the target and launches nothing. So what is
compiled has the launch parameters and specialisations of a real run. Needs a process without TRITON_INTERPRET.
"""

import re
import subprocess
import tempfile
from functools import cache

import torch
import triton
from triton.backends.compiler import GPUTarget

FP8 = torch.float8_e4m3fn


class AbsentH100:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def compile_instead_of_launching():
    """Returns a list that gains each kernel that would have been launched."""
    launched = []
    run = triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        launched.append(run(self, *args, grid=grid, warmup=True, **options))

    triton.runtime.driver.set_active(AbsentH100())
    triton.JITFunction.run = compile_only
    return launched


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
    kernels.prefill_attention(*paged, vector(n + 1), n, 0.1, window, firsts)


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
    floats, integers = vector(n, torch.float32), vector(n)
    for truncate in (False, True):
        kernels.sample(torch.empty(n, 151936), floats, integers, floats, floats, integers, integers, truncate)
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


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled_bytes = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"registers": int(registers), "spilled_bytes": int(spilled_bytes)}


@cache
def describe(kernel):
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "hash": kernel.hash,
        "shared_bytes": kernel.metadata.shared,
        "instructions": sorted(set(re.findall(r"\b(?:(?:ld|st)\.global|cp\.async|wgmma|mma)\.[\w.]+", ptx))),
        "shuffles": ptx.count("shfl.sync"),
        "starts_early": kernel.metadata.launch_pdl,
        "order": re.findall(r"\b(?:griddepcontrol|prefetch|(?:ld|st|atom)\.global|cp\.async|bra|ret)\b[\w.:]*", ptx),
        **resources(kernel),
    }
