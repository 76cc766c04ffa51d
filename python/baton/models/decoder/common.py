"""What sublayers share: RMSNorm, the fused linear layer and the RoPE table."""

import math

import torch
from torch import Tensor

from baton.layers.fused_linear import FusedLinear
from baton.layers.linear import LinearLayer
from baton.models.context import BuildContext
from baton.models.hf_config import RopeConfig
from baton.models.parameters import shard_of
from baton_kernel.prologue_epilogue import Activation, RmsNorm

_KV_SCALE_BOUNDS = 1e-20, 1e20


def norm_weight(context: BuildContext, module: str, size: int) -> Tensor:
    return context.parameters.tensor(f"{module}.weight", size, offset=context.config.norm_offset)


class Norm:
    """An RMSNorm, fused with the addition to the residual stream."""

    def __init__(self, context: BuildContext, module: str, size: int | None = None, eps: float | None = None) -> None:
        weight = norm_weight(context, module, size or context.config.hidden_size)
        self.settings = RmsNorm(weight, eps or context.config.rms_norm_eps)
        self._kernels = context.kernels

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Adds a sublayer's output to the residual stream. Returns the sum normalised, and as it is."""
        return self._kernels.add_rms_norm(x, residual, *self.settings)


def fused_linear(
    context: BuildContext, linear: LinearLayer, norm: Norm | None = None, activation: Activation | None = None
) -> FusedLinear:
    layer = FusedLinear(context.kernels, None if norm is None else norm.settings, linear, activation)
    if layer.is_tunable:
        context.fused_linears.append(layer)
    return layer


def output_projection(context: BuildContext, module: str, inputs: int, taken: range, bias: bool = False) -> FusedLinear:
    """A sublayer's last GEMM, which is row-parallel: from the `taken` inputs to this rank's term of the all-reduce."""
    outputs = [shard_of(module, context.config.hidden_size)]
    return fused_linear(context, context.parameters.linear(inputs, outputs, columns=taken, bias=bias))


def kv_scales(context: BuildContext, module: str) -> tuple[Tensor, Tensor] | None:
    """The checkpoint's scales for an FP8 cache's keys and values, which are cached divided by them."""
    parameters, names = context.parameters, [f"{module}.{part}_scale" for part in "kv"]
    if not context.has_fp8_cache:
        parameters.skipped.update(names)
        return None
    if not any(name in parameters.stored for name in names):
        return None  # quantizers give none to the layers that they ignore
    has_two = names[1] in parameters.stored or any(name.endswith(".v_scale") for name in parameters.stored)
    scales = [parameters.tensor(name, 1, wide=True, bounds=_KV_SCALE_BOUNDS) for name in names[: 1 + has_two]]
    return scales[0], scales[-1]


def rope_table(rope: RopeConfig, head_dim: int, length: int) -> Tensor:
    """Returns fp32 [length, head_dim]: for each position the cosines, then the sines, of its angles."""
    # Models were trained on angles rounded in fp32, which far out differ from exact ones by a hundredth of a radian.
    frequencies = 1 / rope.theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    frequencies = torch.lerp(frequencies, frequencies / rope.factor, _stretched_share(rope, frequencies))
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies)
    return torch.cat((angles.cos(), angles.sin()), dim=1).mul_(rope.amplitude)


def _stretched_share(rope: RopeConfig, frequencies: Tensor) -> Tensor:
    """For each frequency: 0 if it is kept, 1 if it is divided by the factor, or a blend between."""
    if rope.kind == "llama3":
        turns = frequencies * (rope.original_length / math.tau)
        return 1 - _ramp(turns, rope.slow_turns, rope.fast_turns)
    if rope.kind == "yarn":
        pairs = len(frequencies)
        # YaRN blends along the index of a frequency, where llama3 blends along its turns.
        first, last = (
            pairs * math.log(rope.original_length / (math.tau * turns), rope.theta)
            for turns in (rope.fast_turns, rope.slow_turns)
        )
        if rope.round_blend:
            first, last = math.floor(first), math.ceil(last)
        return _ramp(torch.arange(pairs, dtype=torch.float32), max(first, 0), min(last, 2 * pairs - 1))
    return torch.ones_like(frequencies)


def _ramp(values: Tensor, start: float, end: float) -> Tensor:
    if start == end:
        return (values > start).float()
    return ((values - start) / (end - start)).clamp(0, 1)
