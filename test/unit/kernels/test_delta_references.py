"""The references of the gated delta net, against transformers."""

import pytest
import torch
from torch.nn.functional import softplus
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

from unit.kernels.cases import Target
from unit.kernels.delta_cases import ODD, SMALL, ConvCase, DeltaCase, kernel

CPU = Target("cpu", torch.float32)
each_shape = pytest.mark.parametrize("shape", [SMALL, ODD], ids=["small", "odd"])
each_phase = pytest.mark.parametrize(
    ("lengths", "decode"), [([1, 1, 1], True), ([2, 150, 1, 64, 3], False)], ids=["decode", "prefill"]
)


@each_shape
@each_phase
def test_causal_conv(shape, lengths, decode):
    case = ConvCase(CPU, shape, lengths, decode)
    tails = case.state.values()
    expected = [
        qwen.causal_conv1d_update(x.T[None], tail[None], *case.weights, activation="silu")[0].T
        for x, tail in zip(case.inputs[0].split(lengths), tails, strict=True)
    ]

    out, new_tails = case.preview("reference")

    CPU.assert_close(out, torch.cat(expected))
    assert torch.equal(new_tails, tails)


def recur_in_transformers(shape, qkv, a, b, a_log, dt_bias, state):
    key_width = shape.key_heads * shape.key_dim
    q, k = qkv[None, :, : 2 * key_width].unflatten(2, (2, shape.key_heads, -1)).unbind(2)
    v = qkv[None, :, 2 * key_width :].unflatten(2, (shape.value_heads, -1))
    out, state = qwen.torch_recurrent_gated_delta_rule(
        q,
        k,
        v,
        g=-a_log.exp() * softplus(a[None] + dt_bias),
        beta=b[None].sigmoid(),
        initial_state=state.view(1, shape.value_heads, shape.value_dim, shape.key_dim).mT,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return out[0], state.mT.flatten(2)


@each_shape
@each_phase
def test_delta_rule(shape, lengths, decode):
    case = DeltaCase(CPU, shape, lengths, decode)
    case.inputs[0][0] *= 1e-3  # Small enough for the norm's eps to matter.
    sequences = zip(*(tensor.split(lengths) for tensor in case.inputs), case.state.values(), strict=True)
    expected = [recur_in_transformers(shape, *inputs, *case.weights, state) for *inputs, state in sequences]

    for actual, pieces in zip(case.preview("reference"), zip(*expected, strict=True), strict=True):
        CPU.assert_close(actual, torch.cat(pieces))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gated_rms_norm(dtype):
    x, gate = torch.randn(2, 5, 3, 24, dtype=dtype)
    x[0] *= 1e-3
    norm = qwen.Qwen3NextRMSNormGated(24, eps=1e-5).to(dtype).requires_grad_(False)
    norm.weight.normal_()

    out = kernel("gated_rms_norm", "reference")(x, gate.flatten(1), norm.weight, 1e-5)

    assert torch.equal(out, norm(x, gate).flatten(1))
