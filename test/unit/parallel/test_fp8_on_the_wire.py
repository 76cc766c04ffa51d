"""Tokens travel to FP8 experts in the type that those multiply in."""

import pytest
import torch

from baton.parallel.moe.base import DispatchOptions
from baton.parallel.moe.collective import PackedTokens
from baton_kernel import load_kernels
from baton_kernel.fp8 import Fp8
from support.gpus import pretending


@pytest.mark.parametrize(
    ("target", "dtype"), [("sm_80", torch.bfloat16), ("sm_90", torch.float8_e4m3fn), ("gfx942", torch.float8_e4m3fnuz)]
)
def test_tokens_arrive_in_the_type_of_the_device(target, dtype):
    x = torch.randn(3, 128).bfloat16()
    options = DispatchOptions("none", "auto", 4, 2, 128, x.dtype, x.device, load_kernels("torch"), True, 8)
    with pretending(target):
        packed = PackedTokens(options, range(4))
        arrived = packed.unpack(packed.pack(x, torch.zeros(3, 2), torch.ones(3, 2)), lambda y: y).x
    is_fp8 = isinstance(arrived, Fp8)
    assert (arrived.values if is_fp8 else arrived).dtype == dtype
    torch.testing.assert_close(arrived.dequantize(x.dtype) if is_fp8 else arrived, x, atol=1e-3, rtol=0.08)
