"""A batched copy of byte ranges, such as KV pages, in torch."""

from torch import Tensor


def copy_pieces(source: Tensor, destination: Tensor, copies: Tensor, max_size_bytes: int) -> None:
    """Copies between two flat uint8 tensors, which may be the same one.

    A row of `copies` is (source offset, destination offset, size) in bytes. No size exceeds `max_size_bytes`, and no
    piece is written where another is read or written.
    """
    # One memcpy a piece beats any batched gather, which would need an index for every word.
    for source_offset, destination_offset, size_bytes in copies.tolist():
        destination.narrow(0, destination_offset, size_bytes).copy_(source.narrow(0, source_offset, size_bytes))
