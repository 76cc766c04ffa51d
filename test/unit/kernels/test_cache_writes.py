"""A padded step passes the slot -1. Were it to wrap around, it would overwrite the last slot of the cache."""

import pytest
import torch

from support.stages import missing
from unit.kernels.cases import REFERENCE, rope_table, same_bits

FP8 = torch.float8_e4m3fn
BLOCKS, PAGE_SIZE = 3, 6
LAST = BLOCKS * PAGE_SIZE - 1
PATTERNS = [(-1, LAST, 7), (3, -1, -1), (-1, -1, -1), (0, 8, -1)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.stage("1-gpu"))])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        missing("needs a CUDA device")
    return request.param


class Writer:
    """One kernel's inputs. The KV pool has a spare block at either end, where a stray address would land."""

    def __init__(self, name, device, cache_dtype, slot_dtype):
        self.name, dtype = name, torch.bfloat16 if cache_dtype == FP8 else cache_dtype
        self.kv_pool = torch.empty(BLOCKS + 2, 1, 2, 2, PAGE_SIZE, 48, dtype=cache_dtype, device=device)
        self.slots = torch.full((3,), -1, dtype=slot_dtype, device=device)
        self.x, self.q = torch.randn(3, 3 * 48).to(device, dtype), torch.randn(3, 2, 32).to(device, dtype)
        self.rotation = torch.tensor([4, 0, 9], device=device), rope_table(10, 16, device)
        self.norm = torch.ones(32, dtype=dtype, device=device)

    def run(self, kernels, kv_pool):
        keys, values = kv_pool[1:-1, :, 1].unbind(2)
        if self.name == "rope_and_cache":
            kernels.rope_and_cache(self.x, *self.rotation, None, None, 1e-6, keys, values, self.slots)
        else:
            kv = self.x[:, :48]
            kernels.latent_rope_and_cache(self.q, kv, *self.rotation, self.norm, 1e-6, True, keys, self.slots)

    def captured(self, kernels):
        self.run(kernels, self.kv_pool)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.run(kernels, self.kv_pool)
        return graph.replay

    def check(self, call, pattern):
        self.kv_pool.view(torch.uint8).random_(256)
        before, expected = self.kv_pool.clone(), self.kv_pool.clone()
        written = torch.zeros_like(self.kv_pool, dtype=torch.bool)
        for slot in (slot for slot in pattern if slot >= 0):
            written[1 + slot // PAGE_SIZE, :, 1, : 2 if self.name == "rope_and_cache" else 1, slot % PAGE_SIZE] = True
        self.slots.copy_(torch.tensor(pattern))
        self.run(REFERENCE, expected)

        call()

        assert same_bits(expected[~written], before[~written]) and same_bits(self.kv_pool[~written], before[~written])
        step = 2 * torch.finfo(self.kv_pool.dtype).eps
        torch.testing.assert_close(self.kv_pool[written].float(), expected[written].float(), rtol=step, atol=step)


WRITERS = pytest.mark.parametrize("name", ["rope_and_cache", "latent_rope_and_cache"])


@WRITERS
@pytest.mark.parametrize("slot_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float32, FP8])
def test_only_the_named_slots_change(fused, device, name, cache_dtype, slot_dtype):
    writer = Writer(name, device, cache_dtype, slot_dtype)
    replays = [writer.captured(fused)] if device == "cuda" else []
    for call in [lambda: writer.run(fused, writer.kv_pool), *replays]:
        for pattern in PATTERNS:
            writer.check(call, pattern)


@WRITERS
def test_an_fp8_cache_saturates(fused, device, name):
    writer = Writer(name, device, FP8, torch.int64)
    writer.x *= 1e4
    writer.check(lambda: writer.run(fused, writer.kv_pool), (0, 1, 2))
    stored = writer.kv_pool[1, 0, 1, 0, :3].float()
    assert (stored.min(), stored.max()) == (-448, 448)
