"""Runs the census on a product with one fault: `planted_census FAULT [the census's flags]`."""

import sys

import torch
import triton
import triton.language as tl

from baton.executor.piecewise_graphs import PiecewiseGraphs
from baton.layers.linear import QuantizedLinear
from baton.models.decoder.model import Layer
from baton.parallel.moe.deepep import DeepEPLowLatency
from baton_kernel.sparse_attention.reference import KeySet
from benchmark.census.__main__ import main


@triton.jit
def fill(out, length):
    for place in range(length):
        tl.store(out + place, 0)


@triton.jit
def square(x, times):
    places = x + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for step in range(times):
        tile = tl.load(places + step * 4096)
        total = tl.dot(tile, tile, total)
    tl.store(places, total.to(tl.bfloat16))


def before(owner, name, extra):
    method = getattr(owner, name)
    setattr(owner, name, lambda self, x, *others: (extra(self, x), method(self, x, *others))[1])


def walk_the_buffer(dispatcher, x):
    slots = torch.zeros(dispatcher.max_tokens, device=x.device)
    fill[(1,)](slots, len(slots))
    fill[(len(slots),)](slots, 1)
    fill[(2,)](slots, len(x))  # this one follows the tokens


FAULTS = {
    "copy": lambda: before(Layer, "__call__", lambda _, x: x.clone()),
    "eager": lambda: setattr(PiecewiseGraphs, "size_for", lambda *_: 0),
    "buffer": lambda: before(DeepEPLowLatency, "dispatch", walk_the_buffer),
    "unlimited": lambda: setattr(KeySet, "limit", property(lambda keys: keys.field.capacity)),
    "widen": lambda: before(QuantizedLinear, "__call__", lambda layer, _: layer.weight.values.bfloat16()),
    "spill": lambda: before(Layer, "__call__", lambda _, x: square[(1,)](x, 100, num_warps=1, maxnreg=64)),
}

if __name__ == "__main__":
    FAULTS[sys.argv.pop(1)]()
    sys.exit(main())
