"""The C++ kernels against their references, at random and ragged sizes."""

import copy
from dataclasses import fields, replace
from random import Random

import pytest
import torch

from baton.selection.compare import tensors_of
from baton_kernel import Kernels, has_kernel, load_kernel
from baton_kernel.cpp import kernels
from baton_kernel.routing import Routing
from unit.attention.dense import FP8
from unit.cpp.cases import CASES, WEIGHT_DTYPES, quantized, size
from unit.kernels.cases import REFERENCE, rope_table, same_bits, sampling_inputs
from unit.kernels.quantized_cases import random_quantized


def test_every_kernel_has_cases():
    assert set(CASES) == {field.name for field in fields(Kernels) if has_kernel(field.name, "cpp")}


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_returns_and_writes_what_its_reference_does(build, draws, name):
    for draw in draws(40):
        theirs = copy.deepcopy(ours := CASES[name](build, draw))
        actual, expected = load_kernel(name, "cpp")(*ours), load_kernel(name, "torch")(*theirs)
        for one, other in zip(
            tensors_of(actual) + tensors_of(ours), tensors_of(expected) + tensors_of(theirs), strict=True
        ):
            one, other = (each.float() if each.dtype == FP8 else each for each in (one, other))
            tolerance = {"atol": 3e-5, "rtol": 2e-5} if other.is_floating_point() else {}
            if tolerance and any(getattr(each, "code", None) == "int4" for each in ours):
                tolerance["atol"] = 4e-4  # a few tokens are multiplied in fixed point, which the next test bounds
            torch.testing.assert_close(one, other, equal_nan=True, **tolerance)


@pytest.mark.parametrize("tokens", [1, 2, 5, 7])
def test_int4_takes_each_input_to_within_16_bits_of_its_groups_largest(build, tokens):
    weight = replace(random_quantized("int4", 40, 256, group_size=64), panel_rows=build.panel_rows)
    plain = replace(weight, panel_rows=0).dequantize(torch.float64)
    for part in weight.panels:
        kernels.pack(part)
    x = torch.randn(tokens, 256) * torch.tensor([1e-20, 1, 0, 1e4]).repeat_interleave(64)
    x[:, 70] = 3000
    errors = (kernels.quantized_linear(x, weight, None) - x.double() @ plain.T).abs()
    steps = x.view(tokens, 4, 64).abs().amax(2).repeat_interleave(64, 1).double() / 32767
    assert (errors <= steps / 2 @ plain.abs().T).all()


@pytest.mark.parametrize("dtype", WEIGHT_DTYPES)
def test_packing_keeps_every_bit(build, draws, dtype):
    for draw in draws(10):
        plain = torch.randn(2, size(draw, 100), size(draw, 50)).to(dtype)
        weight = build.packed(plain)
        assert torch.equal(weight[1].dequantize(dtype), plain[1])
        kernels.unpack(weight)
        assert same_bits(weight.values, plain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_number_widens_exactly(build, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(64, -1)
    widened = kernels.packed_embedding(torch.arange(64), build.packed(every))
    torch.testing.assert_close(widened, every.float(), atol=0, rtol=0, equal_nan=True)


def test_a_tokens_product_is_the_same_in_any_batch_and_on_any_threads(build, draws):
    x, weight = torch.randn(230, 70), build.packed(torch.randn(150, 70).bfloat16())
    whole = kernels.packed_linear(x, weight, None)
    for draw in draws(12):
        part = slice(first := draw.randrange(30), first + size(draw, 200))
        assert torch.equal(kernels.packed_linear(x[part], weight, None), whole[part])


def test_an_fp8_cache_rounds_and_saturates_as_torch_does(build):
    codes = torch.arange(256, dtype=torch.uint8).view(FP8).float().sort().values[:254]
    between = (codes[1:] + codes[:-1]) / 2
    near = [between.nextafter(torch.tensor(side)) for side in (-1e9, 1e9)]
    values = torch.cat([codes, between, *near, torch.tensor([1e9, -torch.inf, torch.nan])])
    qkv, zero, caches = values.repeat(1, 3), torch.tensor([0]), torch.zeros(2, 2, 1, 1, 1, len(values)).to(FP8)
    for kernel, (keys, cached) in zip((kernels.rope_and_cache, REFERENCE.rope_and_cache), caches, strict=True):
        kernel(qkv, zero, rope_table(1, 2), None, None, 0, keys, cached, zero)
    torch.testing.assert_close(*caches[:, 1].float(), atol=0, rtol=0, equal_nan=True)
    pages = torch.zeros_like(caches[0, 0]), caches[0, 1], zero.int()[None], zero, zero + 1
    read = kernels.decode_attention(torch.ones(1, 1, len(values)), *pages, 1.0)
    torch.testing.assert_close(read[0, 0], caches[0, 1].float().flatten(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_stays_so_and_in_its_own_row(build, bad):
    x, ones = torch.randn(3, 40), torch.ones(40)
    x[1, 7] = bad
    pages = torch.ones(2, 1, 1, 4, 40).unbind(0)
    sequences = torch.zeros(1, 1, dtype=torch.int32), torch.zeros(3, dtype=torch.int64), torch.full((3,), 4)
    results = [
        kernels.add_rms_norm(x, None, ones, 1e-6)[0],
        kernels.silu_and_mul(x),
        kernels.gelu_and_mul(x),
        kernels.packed_linear(x, build.packed(torch.randn(33, 40)), None),
        *(kernels.quantized_linear(x, quantized(build, Random(seed), 33, 40), None) for seed in range(12)),
        kernels.decode_attention(x[:, None], *pages, *sequences, 1.0)[:, 0],
        kernels.prefill_attention(x[:, None], *pages, *sequences, torch.arange(4), 1.0)[:, 0],
    ]
    assert [result.isfinite().all(1).tolist() for result in results] == [[True, False, True]] * len(results)


def test_squares_that_overflow_give_nan_rather_than_zeros(build):
    assert kernels.add_rms_norm(torch.full((1, 9), 1e30), None, torch.ones(9), 1e-6)[0].isnan().all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_ids_stay_in_range_whatever_the_logits_hold(build, bad):
    logits = torch.randn(3, 24)
    logits[0], logits[1, ::2] = bad, bad
    for temperature in (0.0, 1e-30, 1.0):
        tokens = kernels.sample(*sampling_inputs(logits, temperature, top_k=3, top_p=0.5, min_p=0.1), True)
        assert all(0 <= token < 24 for token in tokens.tolist())
    for scoring in ("softmax", "sigmoid", "sqrtsoftplus"):
        ids, _ = kernels.route(logits, None, Routing(4, scoring, True, 1.0, 4, 2, 2))
        assert all(len(set(chosen) & set(range(24))) == 4 for chosen in ids.tolist())
