"""The real `sgl_kernel` package on a CPU, with only its compiled operator `sparse_prefill_fwd` replaced.

The operator keeps the schema that the wheel's binary declares. Its checks and its loads follow `api/sparse_fwd.h` and
the sparse prefill kernels for sm_90 and sm_100 in `csrc` of sgl-project/FlashMLA, from which the wheel is built.
"""

import mmap
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from support.tools import Tool
from unit.attention.fa3_double import PINS

_NAME = "sparse_prefill_fwd"


@contextmanager
def standing_in():
    """Gives the list of the operator's calls."""
    (packages,) = Tool(PINS).python.parents[1].glob("lib/python*/site-packages")
    with (packages / "sgl_kernel/flashmla_ops.abi3.so").open("rb") as file:
        binary = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    schema = binary[(start := binary.find(f"{_NAME}(Tensor".encode())) : binary.find(b"\0", start)].decode()
    defaults, calls = {each.name: each.default_value for each in torch._C.parse_schema(schema).arguments}, []

    def forward(*values):
        calls.append(call := SimpleNamespace(**defaults | dict(zip(defaults, values, strict=False))))
        _check(**vars(call))
        return _attend(**vars(call))

    with pytest.MonkeyPatch.context() as patch, torch.library._scoped_library("sgl_kernel", "FRAGMENT") as library:
        library.define(schema)
        library.impl(_NAME, forward, "CompositeExplicitAutograd")
        patch.setattr(sys, "path", [*sys.path, str(packages)])
        for compiled in ("common_ops", "sgl_kernel.flashmla_ops"):
            patch.setitem(sys.modules, compiled, SimpleNamespace(__file__=__file__))
        try:
            yield calls
        finally:
            for name in [name for name in sys.modules if name.startswith("sgl_kernel") and not name.endswith("_ops")]:
                del sys.modules[name]


def _check(q, kv, indices, sm_scale, d_v, attn_sink, topk_length):
    """Alignment and the range of a length are what the kernels assume, and the library does not check."""
    (tokens, heads, dim), width = q.shape, indices.shape[2]
    assert tokens > 0 and heads in (64, 128) and dim in (512, 576) and d_v == 512 and width > 0 and width % 128 == 0
    for tensor, dtype, shape, alignment_bytes in (
        (q, torch.bfloat16, q.shape, 16),
        (kv, torch.bfloat16, (len(kv), 1, dim), 16),
        (indices, torch.int32, (tokens, 1, width), 32),
        (attn_sink, torch.float32, (heads,), 4),
        (topk_length, torch.int32, (tokens,), 4),
    ):
        if tensor is not None:
            assert (tensor.dtype, tensor.shape, tensor.device, tensor.stride(-1)) == (dtype, shape, q.device, 1)
            steps = tensor.storage_offset(), *tensor.stride()[:-1]
            assert all(step * tensor.itemsize % alignment_bytes == 0 for step in steps) and max(tensor.stride()) < 2**31
    assert topk_length is None or 0 <= topk_length.min() <= topk_length.max() <= width


def _attend(q, kv, indices, sm_scale, d_v, attn_sink, topk_length):
    """As on sm_100, a row past the length has no weight, but it is loaded, so that its NaN would show."""
    out = q.new_empty((*q.shape[:2], d_v))
    for token, rows in enumerate(indices[:, 0]):
        places = ((rows >= 0) & (rows < len(kv))).nonzero()[:, 0]
        keys, length = kv[rows[places], 0].float(), len(rows) if topk_length is None else topk_length[token]
        scores = (q[token].float() @ keys.T * sm_scale).where(places < length, -torch.inf)
        totals = scores.logsumexp(1) if attn_sink is None else scores.logsumexp(1).logaddexp(attn_sink)
        out[token] = (scores - totals[:, None]).exp().to(q.dtype).float() @ keys[:, :d_v]
    unmodelled = torch.full(q.shape[:2], torch.nan)
    return [out, unmodelled, unmodelled.clone()]
