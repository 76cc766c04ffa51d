"""A batched copy of byte ranges, such as KV pages, in one Triton launch."""

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.launch import cdiv, jit

_CHUNK_BYTES = 16 * 1024
# Enough to saturate memory; beyond it programs loop, so that one large piece does not multiply every small one.
_TARGET_PROGRAMS = 4096


def copy_pieces(source: Tensor, destination: Tensor, copies: Tensor, max_size_bytes: int) -> None:
    pieces = copies.shape[0]
    if pieces == 0:
        return
    programs_per_piece = min(cdiv(max_size_bytes, _CHUNK_BYTES), cdiv(_TARGET_PROGRAMS, pieces))
    # Triton launches on the thread's current device, which in a new thread is device 0.
    with torch.cuda.device(copies.get_device()):
        _copy_pieces[(pieces, programs_per_piece)](
            source, destination, copies.contiguous(), CHUNK_BYTES=_CHUNK_BYTES, num_warps=8
        )


@jit("source", "destination", "copies")
def _copy_pieces(source: tl.tensor, destination: tl.tensor, copies: tl.tensor, CHUNK_BYTES: tl.constexpr) -> None:
    copy = copies + tl.program_id(0).to(tl.int64) * 3
    read_from, write_to, size_bytes = source + tl.load(copy), destination + tl.load(copy + 1), tl.load(copy + 2)
    aligned = (read_from.to(tl.int64) | write_to.to(tl.int64)) % 16 == 0
    vectors = tl.where(aligned, size_bytes // 16, 0)

    # The hint is on pointers that exist only in this loop, which an unaligned piece never enters.
    chunk_words: tl.constexpr = CHUNK_BYTES // 4
    words = vectors * 4
    for first_word in range(tl.program_id(1).to(tl.int64) * chunk_words, words, tl.num_programs(1) * chunk_words):
        word = first_word + tl.arange(0, chunk_words)
        source_words = tl.multiple_of(read_from.to(tl.pointer_type(tl.int32)) + word, 16)
        destination_words = tl.multiple_of(write_to.to(tl.pointer_type(tl.int32)) + word, 16)
        tl.store(destination_words, tl.load(source_words, word < words), word < words)

    # What is left is the tail of an aligned piece, or all of an unaligned one.
    chunk_bytes: tl.constexpr = CHUNK_BYTES // 8
    start = vectors * 16 + tl.program_id(1) * chunk_bytes
    for first_byte in range(start, size_bytes, tl.num_programs(1) * chunk_bytes):
        byte = first_byte + tl.arange(0, chunk_bytes)
        tl.store(write_to + byte, tl.load(read_from + byte, byte < size_bytes), byte < size_bytes)
