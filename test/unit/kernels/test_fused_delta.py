"""The fused kernels of the gated delta net, against their references."""

import pytest

from unit.kernels.cases import same_bits
from unit.kernels.delta_cases import ODD, QWEN3_NEXT, SMALL, ConvCase, DeltaCase, Shape, kernel, strided

each_shape = pytest.mark.parametrize(
    "shapes", [(SMALL, QWEN3_NEXT), (ODD, Shape(16, 48, 128, 128, conv_width=3))], ids=["usual", "odd"]
)


def assert_matches_reference(case):
    for actual, expected in zip(case.preview("fused"), case.preview("reference"), strict=True):
        case.assert_close(actual, expected)


@each_shape
@pytest.mark.parametrize("lengths", [None, [2, 1, 3], [4, 2], [1, 21, 0, 2, 3, 9]], ids=str)
def test_causal_conv(target, shapes, lengths):
    decode = lengths is None
    lengths = [1] * target.pick(3, 257) if decode else lengths
    case = ConvCase(target, target.pick(*shapes), lengths, decode)
    (out, tails), (expected, expected_tails) = case.preview("fused"), case.preview("reference")
    case.assert_close(out, expected)
    assert same_bits(tails, expected_tails)


def test_causal_conv_over_several_tiles(target):
    assert_matches_reference(ConvCase(target, Shape(1, 2, 16, 120), target.pick([18, 2], [4099, 2, 1000])))


@each_shape
def test_delta_decode(target, shapes):
    case = DeltaCase(target, target.pick(*shapes), [1] * target.pick(2, 67), decode=True)
    case.inputs[0][0] *= 1e-3  # Small enough for the norm's eps to matter.
    assert_matches_reference(case)


def test_delta_decode_over_several_tiles(target):
    assert_matches_reference(DeltaCase(target, Shape(1, 2, 128, 40), [1], decode=True))


@pytest.mark.parametrize(
    ("shapes", "lengths"),
    [((SMALL, QWEN3_NEXT), [3, 0, 70]), ((ODD, Shape(16, 48, 128, 128)), [64]), ((Shape(1, 1, 16, 8), ODD), [65, 1])],
    ids=["usual", "odd", "one-past-a-chunk"],
)
def test_delta_prefill(target, shapes, lengths):
    case = DeltaCase(target, target.pick(*shapes), target.pick(lengths, [*lengths, 2051, 1, 128]))
    case.inputs[0][0] *= 1e-3
    assert_matches_reference(case)


@pytest.mark.parametrize("dim", [24, 128])
def test_gated_rms_norm(target, dim):
    tokens, heads = target.pick((7, 3), (1031, 48))
    x, gate, weight = target.randn(tokens, heads, dim), strided(target, tokens, heads * dim), target.randn(dim)
    x[0] *= 1e-3
    out, expected = (kernel("gated_rms_norm", kind)(x, gate, weight, 1e-5) for kind in ("fused", "reference"))
    target.assert_close(out, expected)
