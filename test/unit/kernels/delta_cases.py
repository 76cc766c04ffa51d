"""Inputs for the kernels of a gated delta net."""

from dataclasses import dataclass
from importlib import import_module
from itertools import accumulate

import torch

from support.stages import require
from unit.kernels.cases import JUNK_BLOCK, same_bits


def kernel(name, kind):
    if kind == "fused":
        require("triton")
    return getattr(import_module(f"baton_kernel.{name}.{kind}"), name)


@dataclass(frozen=True)
class Shape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int = 4

    @property
    def channels(self):
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


SMALL = Shape(2, 4, 16, 8)
ODD = Shape(1, 3, 20, 72, conv_width=3)
QWEN3_NEXT = Shape(16, 32, 128, 128)


class PagedState:
    """Random state on scattered blocks, in a pool that is otherwise NaN.

    Each sequence has `parts` runs of `part_elements`, in shuffled order and with gaps. The last sequence owns the last
    row of the table and the last block, where an index of -1 would wrap around to. A block before the pool and a row
    before the table catch a -1 that is taken as an address.
    """

    def __init__(self, target, dtype, batch, parts, part_elements, unit, index_dtype):
        pitch = part_elements + unit
        offsets = torch.randperm(parts) * pitch + unit
        block_elements = (parts * pitch // unit // 5 | 1) * unit
        width = -(-parts * pitch // block_elements)
        blocks = torch.cat((torch.randperm(batch * width - 1), torch.tensor([batch * width - 1]))) + 1
        rows = torch.cat((torch.randperm(batch)[: batch - 1] + 1, torch.tensor([batch + 1])))
        table = torch.full((batch + 3, width + 1), JUNK_BLOCK)
        table[rows + 1, :width] = blocks.view(batch, width)
        table[:2, :width] = blocks[-width:]
        elements = offsets[:, None] + torch.arange(part_elements)
        places = table[rows + 1][:, elements // block_elements] * block_elements + elements % block_elements

        self.memory = torch.full((batch * width + 2, block_elements), torch.nan, dtype=dtype, device=target.device)
        self.pool = self.memory[1:]
        self.table = table.to(target.device, index_dtype)[1:, :width]
        self.offsets = offsets.to(target.device, torch.int32)
        self.rows = target.indices(rows.tolist()).to(index_dtype)
        self._places = places.to(target.device) + block_elements
        self.memory.view(-1)[self._places] = torch.randn(places.shape, device=target.device).to(dtype)

    def values(self):
        """[batch, parts, part_elements]"""
        return self.memory.take(self._places)

    def assert_untouched(self, before, but_for):
        """Only the state of the sequences `but_for` may differ from `before`, a copy of `memory`."""
        expected, written = before.clone(), self._places[but_for]
        expected.view(-1)[written] = self.memory.take(written)
        assert same_bits(self.memory, expected)


def strided(target, tokens, width):
    return target.randn(tokens, width + 32)[:, 16:-16]


class Case:
    """One call of a kernel that writes state. `inputs` are the tensors with a row for each token."""

    def __init__(self, name, target, shape, lengths, state, inputs, weights):
        self.name, self.target, self.shape, self.lengths = name, target, shape, lengths
        self.state, self.inputs, self.weights = state, inputs, weights
        self.starts = target.indices([0, *accumulate(lengths)]).to(state.rows.dtype)

    def run(self, kind):
        state = self.state
        paged = (state.pool, state.table, state.offsets, state.rows)
        return kernel(self.name, kind)(*self.inputs, *self.weights, *paged, *self.last_arguments())

    def preview(self, kind):
        """Returns the output and the new state, and puts the old state back."""
        before = self.state.memory.clone()
        out, values = self.run(kind), self.state.values()
        self.state.assert_untouched(before, but_for=slice(None))
        self.state.memory.copy_(before)
        return out, values


class ConvCase(Case):
    def __init__(self, target, shape, lengths, decode=False, index_dtype=torch.int64):
        state = PagedState(target, target.dtype, len(lengths), shape.channels, shape.conv_width - 1, 2, index_dtype)
        x, weight = strided(target, sum(lengths), shape.channels), target.randn(shape.channels, shape.conv_width) / 2
        super().__init__("causal_conv", target, shape, lengths, state, [x], [weight])
        self.decode = decode

    def last_arguments(self):
        return None if self.decode else self.starts, max(self.lengths)


class DeltaCase(Case):
    def __init__(self, target, shape, lengths, decode=False, index_dtype=torch.int64, state_dtype=torch.float32):
        heads, tokens, matrix = shape.value_heads, sum(lengths), shape.value_dim * shape.key_dim
        state = PagedState(target, state_dtype, len(lengths), heads, matrix, shape.key_dim, index_dtype)
        inputs = [strided(target, tokens, shape.channels), *target.randn(tokens, 2 * heads).chunk(2, dim=1)]
        # From heads that remember hundreds of tokens to heads that remember one.
        weights = [torch.linspace(-6, 1, heads, device=target.device), torch.randn(heads, device=target.device)]
        super().__init__("delta_decode" if decode else "delta_prefill", target, shape, lengths, state, inputs, weights)
        self.decode = decode

    def last_arguments(self):
        ragged = () if self.decode else (self.starts, max(self.lengths))
        return self.shape.key_heads, self.shape.key_dim, *ragged
