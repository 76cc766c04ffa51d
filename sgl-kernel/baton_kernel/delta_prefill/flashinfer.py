"""The gated delta rule's prefill on FlashInfer's context-parallel kernels for Hopper, which need no nvcc.

The library takes contiguous q, k and v, the decay itself and beta in fp32, and unpaged fp32 states [batch, heads,
value_dim, key_dim]. It ignores `use_qk_l2norm_in_kernel`. So Triton kernels pack its inputs and page its states again.

It takes only the steps of a few long prompts, and all others go to Baton's kernel. Its plain kernel is never used: no
warm-up would reach that, and it would compile in the middle of serving.
"""

from importlib import import_module
from importlib.util import find_spec

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.delta_prefill import fused
from baton_kernel.delta_runs.reference import value_shape
from baton_kernel.fused_delta_net import block_of, gates, head_columns, inverse_lengths, locate_lines
from baton_kernel.launch import jit, sm_count
from baton_kernel.limits import limits_of
from baton_kernel.pdl import await_inputs, pdl_options
from baton_kernel.query_tiles import count_tiles, locate_tile

_DIM = 128  # the only size of head that it has
# A shorter step would wait for the host, which makes seven launches here. The warm-up also reaches all of Baton's own
# kernels with a prompt below this length.
_MIN_TOKENS = 2048
_MAX_STATES = 256  # each takes 320 KiB, here and in the library's workspace
_BLOCK_ROWS = 32


def suits(device: torch.device) -> bool:
    is_hopper = device.type == "cuda" and limits_of(device).target == "sm_90"
    return is_hopper and all(find_spec(package) for package in ("flashinfer", "cutlass"))


def delta_prefill(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    pool: Tensor,
    table: Tensor,
    offsets: Tensor,
    rows: Tensor,
    key_heads: int,
    key_dim: int,
    query_starts: Tensor,
    longest: int,
    out: Tensor | None = None,
) -> Tensor:
    tokens, batch, (heads, value_dim) = qkv.shape[0], rows.shape[0], value_shape(qkv, a, key_heads, key_dim)
    paged = pool, table, offsets, rows
    fits = key_dim == value_dim == _DIM and qkv.element_size() == 2 and batch * heads <= _MAX_STATES
    # By the library's own rule, context parallelism pays where whole sequences would fill less than half of the SMs.
    pays = longest >= _MIN_TOKENS and 2 * heads * tokens < sm_count(qkv.device) * longest
    if not (fits and pays):
        return fused.delta_prefill(qkv, a, b, a_log, dt_bias, *paged, key_heads, key_dim, query_starts, longest, out)

    (q, k), v = qkv.new_empty((2, tokens, key_heads, _DIM)), qkv.new_empty((tokens, heads, _DIM))
    decays, betas = (qkv.new_empty((tokens, heads), dtype=torch.float32) for _ in range(2))  # each must be aligned
    # These are two, since a sequence's first segment may read its state after the last has written it.
    before, after = qkv.new_empty((2, batch, heads, _DIM, _DIM), dtype=torch.float32)
    out = torch.empty_like(v) if out is None else out
    sizes = {"HEADS": heads, "DIM": _DIM, "BLOCK_ELEMENTS": pool.shape[1], "BLOCK_ROWS": _BLOCK_ROWS, **pdl_options()}

    def copy_states(states: Tensor, to_pool: bool) -> None:
        _copy_states[(_DIM // _BLOCK_ROWS, heads, batch)](
            states, *paged, query_starts, table.stride(0), TO_POOL=to_pool, **sizes
        )

    _pack_tokens[(count_tiles(tokens, batch, _BLOCK_ROWS) * heads,)](
        qkv, a, b, a_log, dt_bias, table, offsets, rows, query_starts, q, k, v, decays, betas,
        batch, qkv.stride(0), a.stride(0), b.stride(0), table.stride(0), KEY_HEADS=key_heads, **sizes,
    )  # fmt: skip
    copy_states(before, to_pool=False)
    import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule(
        q, k, v, g=decays, beta=betas, scale=_DIM**-0.5, cu_seqlens=query_starts.long(), use_cp=True,
        initial_state=before, output_final_state=True, output_state=after, output=out,
    )  # fmt: skip
    copy_states(after, to_pool=True)
    return out


@jit("a", "b", "table", "offsets", "rows", "query_starts", "batch", "a_stride", "b_stride", "table_stride")
def _pack_tokens(
    qkv: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    table: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    query_starts: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    decays: tl.tensor,
    betas: tl.tensor,
    batch: tl.tensor,
    qkv_stride: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    table_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_ELEMENTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Packs one value head's inputs for a tile of tokens, with zeros for those of padding.

    The library loads whole tiles of q, k and v across the end of a sequence, and multiplies the excess by zero. So a
    NaN there would reach the sequence before. It is moved to the decay, which is loaded for one sequence alone.
    """
    await_inputs(PDL)
    dtype = qkv.dtype.element_ty
    head = tl.program_id(0) % HEADS
    sequence, skipped = locate_tile(tl.program_id(0) // HEADS, query_starts, batch, 1, BLOCK_ROWS)
    token = tl.load(query_starts + sequence).to(tl.int64) + skipped + tl.arange(0, BLOCK_ROWS)
    present, row = token < tl.load(query_starts + sequence + 1), tl.load(rows + sequence)
    live = present & (block_of(table, table_stride, row, tl.load(offsets + head), True, BLOCK_ELEMENTS) >= 0)

    dim = tl.arange(0, DIM)[None, :]
    q_column, k_column, v_column = head_columns(head, KEY_HEADS, HEADS, DIM, DIM)
    vectors = qkv + token[:, None] * qkv_stride + dim
    q, k = tl.load(vectors + q_column, live[:, None], other=0.0), tl.load(vectors + k_column, live[:, None], other=0.0)
    q, k = q * inverse_lengths(q)[:, None], k * inverse_lengths(k)[:, None]
    v = tl.load(vectors + v_column, live[:, None], other=0.0).to(tl.float32)
    raw_a = tl.load(a + token * a_stride + head, live, other=0.0)
    raw_b = tl.load(b + token * b_stride + head, live, other=0.0)
    log_decay, beta = gates(raw_a, raw_b, tl.load(a_log + head), tl.load(dt_bias + head))

    is_finite = tl.abs(q + k + v) < float("inf")
    own = token * HEADS + head
    tl.store(decays + own, tl.where(tl.min(is_finite.to(tl.int32), 1) > 0, tl.exp(log_decay), float("nan")), present)
    tl.store(betas + own, beta, present)
    tl.store(values + own[:, None] * DIM + dim, tl.where(is_finite, v, 0.0).to(dtype), present[:, None])
    if head % (HEADS // KEY_HEADS) == 0:
        places = token[:, None] * (KEY_HEADS * DIM) + q_column + dim
        tl.store(queries + places, tl.where(is_finite, q, 0.0).to(dtype), present[:, None])
        tl.store(keys + places, tl.where(is_finite, k, 0.0).to(dtype), present[:, None])


@jit("table", "offsets", "rows", "query_starts", "table_stride")
def _copy_states(
    states: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    query_starts: tl.tensor,
    table_stride: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_ELEMENTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    TO_POOL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    head, sequence = tl.program_id(1), tl.program_id(2)
    line, dim = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None], tl.arange(0, DIM)[None, :]
    row, offset = tl.load(rows + sequence), tl.load(offsets + head)
    lines, live = locate_lines(pool, table, table_stride, row, offset, line, DIM, DIM, BLOCK_ELEMENTS)
    packed = states + ((sequence * HEADS + head) * DIM + line) * DIM + dim
    if TO_POOL:
        # The library writes no state for a sequence without tokens.
        has_tokens = tl.load(query_starts + sequence + 1) > tl.load(query_starts + sequence)
        tl.store(lines + dim, tl.load(packed).to(pool.dtype.element_ty), live & has_tokens)
    else:
        tl.store(packed, tl.load(lines + dim, live, other=0.0).to(tl.float32))
