"""Inputs for the kernels of a gated delta net."""

from dataclasses import dataclass, replace
from importlib import import_module
from itertools import accumulate

import torch

from baton.core.arithmetic import cdiv
from support.stages import require
from unit.kernels.cases import JUNK_BLOCK, same_bits


def kernel(name, kind):
    if kind != "reference":
        require("triton")
    return getattr(import_module(f"baton_kernel.{name}.{kind}"), name)


@dataclass(frozen=True)
class Shape:
    """The sizes of a gated delta net layer."""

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
        block_elements = max(3, parts * pitch // unit // 5 | 1) * unit
        width = cdiv(parts * pitch, block_elements)
        blocks = torch.cat((torch.randperm(batch * width - 1), torch.tensor([batch * width - 1]))) + 1
        rows = torch.cat((torch.randperm(batch)[: batch - 1] + 1, torch.tensor([batch + 1])))
        table = torch.full((batch + 3, width + 1), JUNK_BLOCK)
        table[rows + 1, :width] = blocks.view(batch, width)
        table[:2, :width] = blocks[-width:]
        elements = offsets[:, None] + torch.arange(part_elements)
        places = table[rows + 1][:, elements // block_elements] * block_elements + elements % block_elements

        self.memory = torch.full((batch * width + 2, block_elements), torch.nan, dtype=dtype, device=target.device)
        self.memory[0] = 7  # A stray NaN would not show among NaN.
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

    def __init__(self, target, shape, state, weights):
        self.target, self.shape, self.state, self.weights = target, shape, state, weights

    def feed(self, inputs, lengths, decode):
        self.inputs, self.lengths, self.decode = inputs, lengths, decode
        self.starts = self.target.indices([0, *accumulate(lengths)]).to(self.state.rows.dtype)

    def tensors(self):
        return *self.inputs, *self.weights, self.state.pool, self.state.table, self.state.offsets, self.state.rows

    def assert_close(self, actual, expected):
        """At the precision of the inputs or the state, whichever is less, and at the scale of `expected`."""
        dtype = max(self.target.dtype, expected.dtype, key=lambda dtype: torch.finfo(dtype).eps)
        replace(self.target, dtype=dtype).assert_close(actual, expected, magnitude=expected.abs().max().item() / 2)

    def preview(self, kind):
        """Returns the output and the new state, and puts the old state back."""
        before = self.state.memory.clone()
        out, values = self.run(kind), self.state.values()
        self.state.assert_untouched(before, but_for=slice(None))
        self.state.memory.copy_(before)
        return out, values


class RunsCase(Case):
    """The sequences of another case, given as runs."""

    def __init__(self, case, longest, keeps_all):
        vars(self).update(vars(case))
        self._run_tokens, self._options = case.run_tokens, (longest, keeps_all)
        self.owners = torch.repeat_interleave(self.starts.diff().long())

    def run(self, kind):
        return self._run_tokens(kind, *self.tensors()[:-1], self.state.rows[self.owners], options=self._options)

    def assert_close(self, actual, expected):
        """A later token reads a rounded state, so its output is no more precise than that."""
        dtype = max(self.state.pool.dtype, expected.dtype, key=lambda dtype: torch.finfo(dtype).eps)
        super().assert_close(actual.to(dtype), expected.to(dtype))


class ConvCase(Case):
    """One call of a causal conv1d kernel."""

    def __init__(self, target, shape, lengths, decode=False, index_dtype=torch.int64):
        state = PagedState(target, target.dtype, len(lengths), shape.channels, shape.conv_width - 1, 2, index_dtype)
        super().__init__(target, shape, state, [target.randn(shape.channels, shape.conv_width) / 2])
        self.feed([strided(target, sum(lengths), shape.channels)], lengths, decode)

    def run(self, kind):
        if self.decode:
            return self.run_tokens(kind, *self.tensors())
        return kernel("causal_conv", kind)(*self.tensors(), self.starts)

    def run_tokens(self, kind, *tensors, options=(1, False)):
        return kernel("causal_conv_runs", kind)(*tensors, *options)


class DeltaCase(Case):
    """One call of a gated delta rule kernel."""

    def __init__(self, target, shape, lengths, decode=False, index_dtype=torch.int64, state_dtype=torch.float32):
        heads, tokens, matrix = shape.value_heads, sum(lengths), shape.value_dim * shape.key_dim
        state = PagedState(target, state_dtype, len(lengths), heads, matrix, shape.key_dim, index_dtype)
        # From heads that remember hundreds of tokens to heads that remember one.
        a_log = torch.linspace(-6, 1, heads, device=target.device)
        super().__init__(target, shape, state, [a_log, torch.randn_like(a_log)])
        a, b = target.randn(tokens, 2 * heads).chunk(2, dim=1)
        self.feed([strided(target, tokens, shape.channels), a, b], lengths, decode)

    def run(self, kind):
        if self.decode:
            return self.run_tokens(kind, *self.tensors())
        arguments = (*self.tensors(), self.shape.key_heads, self.shape.key_dim)
        return self._into_out(kernel("delta_prefill", kind), *arguments, self.starts, max(self.lengths))

    def run_tokens(self, kind, *tensors, options=(1, False)):
        return self._into_out(kernel("delta_runs", kind), *tensors, self.shape.key_heads, self.shape.key_dim, *options)

    def _into_out(self, run, qkv, *arguments):
        out = qkv.new_full((len(qkv), self.shape.value_heads, self.shape.value_dim), torch.nan)
        assert run(qkv, *arguments, out) is out
        return out
