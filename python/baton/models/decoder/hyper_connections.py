"""Manifold-constrained hyper-connections (mHC): several residual streams, which each sublayer reads and mixes."""

import torch
from torch import Tensor

from baton.models.context import BuildContext
from baton_kernel.stream_weights.reference import HyperConnection


class StreamMixer:
    """One hyper-connection. The streams of a token lie side by side in its row."""

    def __init__(self, context: BuildContext, prefix: str, only_reads: bool = False) -> None:
        config, hyper = context.config, context.config.hyper
        assert hyper is not None
        outputs, parts = (hyper.streams, 1) if only_reads else (hyper.streams * (2 + hyper.streams), 3)
        shapes = {"fn": (outputs, config.residual_size), "base": (outputs,), "scale": (parts,)}
        weight, bias, scales = (context.parameters.tensor(prefix + name, *shapes[name], wide=True) for name in shapes)
        settings = hyper.streams, config.rms_norm_eps, hyper.eps, hyper.iterations
        self._connection, self._streams = HyperConnection(weight, bias, scales, *settings), hyper.streams
        self._kernels = context.kernels

    def read(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a sublayer's input, and the weights that `write` takes."""
        weights = self._kernels.stream_weights(streams, self._connection)
        return self._kernels.mix_streams(streams, weights[:, : self._streams, None], None, None), weights

    def write(self, streams: Tensor, weights: Tensor, term: Tensor) -> Tensor:
        gains, mixing = weights[:, self._streams : 2 * self._streams], weights[:, 2 * self._streams :]
        return self._kernels.mix_streams(streams, torch.unflatten(mixing, 1, (self._streams, -1)), term, gains)
