"""What the census takes for granted: which bytes the kernels load, as Triton's interpreter sees them."""

import numpy as np
import pytest
import torch

from baton_kernel.sparse_attention.reference import KeySet
from support.gpus import pretending
from support.stages import require
from unit.kernels.cases import REFERENCE, Target
from unit.kernels.quantized_cases import random_quantized
from unit.kernels.test_fused_sparse import field_for, places_at

TARGET = Target("cpu", torch.float16)


@pytest.fixture
def times_loaded(monkeypatch):
    """Gives, for each element of a tensor, how often kernels have loaded it."""
    builder, addresses = require("triton.runtime.interpreter").InterpreterBuilder, []
    load = builder.create_masked_load

    def noted(self, pointers, mask, *others):
        addresses.append(pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64))
        return load(self, pointers, mask, *others)

    def count(tensor):
        storage = tensor.untyped_storage()
        offsets = torch.from_numpy(np.concatenate(addresses)) - storage.data_ptr()
        own = offsets[(offsets >= 0) & (offsets < storage.nbytes())] // tensor.itemsize
        counts = own.bincount(minlength=storage.nbytes() // tensor.itemsize)
        return counts.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    monkeypatch.setattr(builder, "create_masked_load", noted)
    return count


@pytest.mark.parametrize("context", [400, 20_000])
def test_sparse_attention_loads_each_chosen_key_once_and_no_other(fused, times_loaded, context):
    places, count = places_at(TARGET, [context - 1]), 260
    field = field_for(TARGET, places, 32)
    chosen = REFERENCE.top_k(torch.randn(1, field.capacity), places, field, count)
    with pretending("sm_90"):
        fused.sparse_attention(
            TARGET.randn(1, 64, 24), TARGET.randn(1, 64, 8), places, 0.2, None, KeySet(field, chosen)
        )
    loads = field._replace(cache=times_loaded(field.cache))
    assert loads.cache.sum() == count * 32 and (loads.read(places.rows, chosen.long()) == 1).all()


@pytest.mark.parametrize("tokens", [1, 32])
def test_a_dense_gemm_loads_each_packed_byte_once(fused, times_loaded, tokens):
    weight = random_quantized("nvfp4", 128, 1024, group_size=16)
    with pretending("sm_90"):
        fused.quantized_linear(TARGET.randn(tokens, 1024), weight, None)
    assert (times_loaded(weight.values) == 1).all() and (times_loaded(weight.scales) == 1).all()


def test_experts_load_each_packed_byte_of_the_chosen_ones_once(fused, times_loaded):
    stacks = [random_quantized("mxfp4", 3, rows, 128, group_size=32) for rows in (256, 128)]
    ids = torch.tensor([[0], [2], [2]], dtype=torch.int32)
    fused.run_experts(TARGET.randn(3, 128), ids, torch.ones(3, 1), *stacks, 1.0)
    for stack in stacks:
        assert [loads.unique().tolist() for loads in times_loaded(stack.values)] == [[1], [0], [1]]
