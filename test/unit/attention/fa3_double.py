"""The real `sgl_kernel` package on a CPU, with only its compiled operator `fwd` replaced.

The operator keeps the schema that the wheel's binary declares. Its checks, its loads and its launches follow
`flash_api.cpp` and `paged_kv.h` in the `hopper` folder of sgl-project/sgl-attn, from which the wheel is built.
"""

import mmap
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support.tools import Tool
from unit.attention.launches import uncounted

PINS = Path(__file__).parent / "pins" / "sglang-kernel.txt"
_MODELLED = {
    *("q", "k", "v", "q_v", "out", "cu_seqlens_q", "max_seqlen_q", "seqused_k", "page_table", "kv_batch_idx"),
    *("leftpad_k", "softmax_scale", "is_causal", "window_size_left", "window_size_right", "num_splits"),
    *("is_rotary_interleaved", "sinks"),
}
_SMALLEST_TILE_KEYS = 64


@contextmanager
def standing_in():
    """Gives the list of the operator's calls."""
    (packages,) = Tool(PINS).python.parents[1].glob("lib/python*/site-packages")
    with (packages / "sgl_kernel/flash_ops.abi3.so").open("rb") as file:
        binary = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    schema = binary[(start := binary.find(b"\0fwd(Tensor") + 1) : binary.find(b"\0", start)].decode()
    names, calls = [argument.name for argument in torch._C.parse_schema(schema).arguments], []

    def fwd(*values):
        calls.append(call := SimpleNamespace(**dict(zip(names, values, strict=True))))
        with uncounted() as launch:
            return _forward(call, launch)

    with pytest.MonkeyPatch.context() as patch, torch.library._scoped_library("sgl_kernel", "FRAGMENT") as library:
        library.define(schema)
        library.impl("fwd", fwd, "CompositeExplicitAutograd")
        patch.setattr(sys, "path", [*sys.path, str(packages)])
        for compiled in ("common_ops", "sgl_kernel.flash_ops"):
            patch.setitem(sys.modules, compiled, SimpleNamespace(__file__=__file__))
        try:
            yield calls
        finally:
            for name in [name for name in sys.modules if name.startswith(("sgl_kernel", "baton.layers.attention.fa3"))]:
                if name != "sgl_kernel.flash_ops":
                    del sys.modules[name]


def _check(call):
    """Returns the batch size. Alignment and strides are what the kernels assume, and the library does not check."""
    q, k, v, table = call.q, call.k, call.v, call.page_table
    unknown = {name for name, value in vars(call).items() if isinstance(value, torch.Tensor) or value} - _MODELLED
    assert not unknown, f"the double lacks {unknown}"
    assert q.dtype in (torch.float16, torch.bfloat16) and k.stride(3) == v.stride(3) == 1
    for tensor in filter(torch.is_tensor, (q, k, v, call.q_v, call.out)):
        assert (tensor.dtype, tensor.device, tensor.stride(-1)) == (q.dtype, q.device, 1)
        assert all(elements % 8 == 0 for elements in (tensor.storage_offset(), *tensor.stride()[:-1], tensor.shape[-1]))
    assert q.dim() == (4 if call.cu_seqlens_q is None else 3)
    batch, dim, value_dim = len(q) if q.dim() == 4 else len(call.cu_seqlens_q) - 1, q.shape[-1], v.shape[3]
    assert k.shape == (*v.shape[:3], dim) and q.shape[-2] % k.shape[2] == 0 and dim <= 256
    assert value_dim == dim or (128 < dim <= 192 and 96 < value_dim <= 128) or (dim <= 64 and value_dim <= 512)
    assert call.q_v is None or (dim <= 64 and value_dim >= 256)
    assert all(each is None or each.shape == (*q.shape[:-1], value_dim) for each in (call.q_v, call.out))
    for tensor in filter(
        torch.is_tensor, (table, call.cu_seqlens_q, call.seqused_k, call.kv_batch_idx, call.leftpad_k)
    ):
        assert (tensor.dtype, tensor.device, tensor.stride(-1)) == (torch.int32, q.device, 1)
    assert all(each is None or each.shape == (batch,) for each in (call.seqused_k, call.kv_batch_idx, call.leftpad_k))
    assert call.kv_batch_idx is not None or len(k if table is None else table) == batch
    assert q.dim() == 4 or call.max_seqlen_q is not None
    assert call.num_splits <= 256
    assert call.sinks is None or (call.sinks.dtype, call.sinks.shape) == (torch.bfloat16, q.shape[-2:-1])
    return batch


def _forward(call, launch):
    batch, q = _check(call), call.q
    out = q.new_empty((*q.shape[:-1], call.v.shape[3])) if call.out is None else call.out
    log_totals = q.new_empty(q.shape[:-1], dtype=torch.float32)
    if any(each is not None for each in (call.cu_seqlens_q, call.seqused_k, call.leftpad_k)):
        launch("prepare_varlen_num_blocks", "attention", *["combine"] * (call.num_splits != 1))
    else:
        launch("attention", "either combine or the zeroing of its semaphore")
    for number in range(0 if q.is_meta else batch):
        mine = number if q.dim() == 4 else slice(*call.cu_seqlens_q[number : number + 2].tolist())
        assert len(q[mine]) <= (call.max_seqlen_q or q.shape[1])
        k, v, length = _load(call, number)
        scores = torch.einsum("qhd,khd->qhk", q[mine].float(), k)
        if call.q_v is not None:
            scores += torch.einsum("qhd,khd->qhk", call.q_v[mine].float(), v)
        key, own = torch.arange(len(k)), torch.arange(length - len(scores), length)[:, None, None]
        left, right = call.window_size_left, 0 if call.is_causal else call.window_size_right
        visible = (key < length) & ((left < 0) | (key >= own - left)) & ((right < 0) | (key <= own + right))
        scores = (scores * call.softmax_scale).where(visible, -torch.inf)
        totals = scores.logsumexp(2) if call.sinks is None else scores.logsumexp(2).logaddexp(call.sinks.float())
        out[mine], log_totals[mine] = torch.einsum("qhk,khd->qhd", (scores - totals[..., None]).exp(), v), totals
    return out, log_totals.mT.contiguous(), None, None


def _load(call, number):
    """The keys and values that one sequence's programs may load, hidden or not, and how many of them are its own."""
    row = number if call.kv_batch_idx is None else int(call.kv_batch_idx[number])
    if call.page_table is None:
        assert call.seqused_k is None and call.leftpad_k is None, "the double lacks these without pages"
        k, v, length = call.k[row], call.v[row], call.k.shape[1]
    else:
        page_size, stop = call.k.shape[1], int(call.seqused_k[number])
        start = 0 if call.leftpad_k is None else int(call.leftpad_k[number])
        has_tma = call.leftpad_k is None and page_size % _SMALLEST_TILE_KEYS == 0
        positions, length = torch.arange(start, stop + has_tma * (-stop % _SMALLEST_TILE_KEYS)), stop - start
        assert 0 <= start < stop
        k, v = (part[call.page_table[row, positions // page_size], positions % page_size] for part in (call.k, call.v))
    return *(part.float().repeat_interleave(call.q.shape[-2] // k.shape[1], dim=1) for part in (k, v)), length
