"""The GEMMs with 4-bit weights, and the experts' biases and clamps, against their references."""

import pytest
import torch

from unit.kernels.cases import REFERENCE
from unit.kernels.moe_cases import assert_rows_close, random_choices
from unit.kernels.quantized_cases import FOUR_BIT_KINDS, GROUP_SIZES, random_epilogue, random_quantized
from unit.kernels.test_fused_moe import ROUNDING, matrices


@pytest.mark.parametrize("kind", FOUR_BIT_KINDS)
@pytest.mark.parametrize(("small", "real"), [((3, 70, 264), (1, 4096, 14336)), ((40, 130, 128), (1031, 2880, 2880))])
def test_a_dense_gemm(target, fused, kind, small, real):
    tokens, rows, columns = target.pick(small, real)
    weight = random_quantized(kind, rows, columns, group_size=GROUP_SIZES[kind], device=target.device)
    arguments = target.randn(tokens, columns + 16)[:, :columns], weight, target.randn(rows) if tokens > 1 else None
    assert_rows_close(
        fused.quantized_linear(*arguments), REFERENCE.quantized_linear(*arguments), ROUNDING[target.dtype]
    )


@pytest.mark.parametrize("kind", [*FOUR_BIT_KINDS, "plain"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_experts_with_biases_and_a_clamp(target, fused, kind, is_masked):
    tokens, experts, hidden, inner = target.pick((5, 3, 72, 40), (300, 8, 2880, 360))
    stacks = matrices(target, experts, hidden, inner)
    if kind != "plain":
        stacks = [random_quantized(kind, *each.shape, group_size=8, device=target.device) for each in stacks]
    if is_masked:
        name, counts = "run_masked_experts", torch.full([experts], tokens, dtype=torch.int32, device=target.device)
        inputs = target.randn(experts, tokens, hidden), counts
    else:
        name, inputs = "run_experts", (target.randn(tokens, hidden), *random_choices(tokens, experts, 2, target.device))
    arguments = *inputs, *stacks, 20 * is_masked, random_epilogue(experts, hidden, inner, inputs[0])
    actual, expected = (getattr(kernels, name)(*arguments).flatten(0, -2) for kernels in (fused, REFERENCE))
    assert_rows_close(actual, expected, ROUNDING[target.dtype])
