"""Hashes every byte of the tensors that a rank loads. Ranks that read the same files share the work."""

import re
import zlib
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from xxhash import xxh3_128_digest, xxh3_128_intdigest

from baton.core.arithmetic import cdiv
from baton.layers.quantization.base import Weight, tensors_of
from baton.models.loader.digest import HASH_BYTES, Terms
from baton.models.parameters import WeightSlot
from baton.parallel.topology import ParallelRank, Shard

_PIECE_BYTES = 1 << 20  # every digest depends on it
_THREADS = 4  # one hashes about as fast as it can read memory, and a copy to a GPU may be faster
_WHOLE = Shard()
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


@dataclass(frozen=True)
class Share:
    """A rank's share of the hashing of a tensor, among the ranks of its node that load it."""

    shard: Shard = _WHOLE
    first_rank: int = 0  # of those ranks. Others may have a replica of an expert, and hash it for themselves


@dataclass(frozen=True)
class Sharing:
    """A rank's share of the hashing on its node. Each node hashes for itself, since its files may differ."""

    dense: Share = Share()
    experts: Share = Share()

    @classmethod
    def of(cls, rank_info: ParallelRank, ranks_on_host: int) -> "Sharing":
        stage = [other for other in on_node(rank_info, ranks_on_host) if other.stage == rank_info.stage]
        experts = [other for other in stage if other.experts == rank_info.experts]
        return cls(share_among(stage, rank_info), share_among(experts, rank_info))


def share_among(ranks: list[ParallelRank], rank_info: ParallelRank) -> Share:
    return Share(Shard(ranks.index(rank_info), len(ranks)), ranks[0].rank)


def on_node(rank_info: ParallelRank, ranks_on_host: int) -> list[ParallelRank]:
    first = rank_info.rank // ranks_on_host * ranks_on_host
    return rank_info.topology.rank_infos[first : first + ranks_on_host]


class Hasher:
    """The hasher of a rank's weights. It works on threads of its own while the same tensors are copied."""

    def __init__(self, sharing: Sharing) -> None:
        self._sharing = sharing
        self._threads = ThreadPoolExecutor(_THREADS, "baton-hash")
        self._queued: list[tuple[str, Future[int]]] = []
        self._terms: dict[str, int] = defaultdict(int)
        self._first_ranks: dict[str, int] = {}

    def add_slot(self, name: str, slot: WeightSlot, stored: Weight) -> None:
        """Hashes a slot's tensor or, if that is a stack of experts, those that this rank holds."""
        if matrices := {part.matrix for part in slot.parts if part.matrix is not None}:
            for matrix in matrices:
                self.add(f"{name}[{matrix}]", stored[matrix], self._sharing.experts)
        else:
            self.add(name, stored, self._sharing.experts if _ONE_EXPERT.search(name) else self._sharing.dense)

    def add(self, name: str, stored: Weight, share: Share) -> None:
        self._first_ranks[name] = share.first_rank
        for tensor in tensors_of(stored):
            if pieces := _own_pieces(name, tensor.nbytes, share.shard):
                own = (
                    tensor.contiguous()
                    .view(-1)
                    .view(torch.uint8)[pieces.start * _PIECE_BYTES : pieces.stop * _PIECE_BYTES]
                )
                label, content = f"{tensor.dtype} {list(tensor.shape)}", own.cpu().numpy().data
                self._queued.append((name, self._threads.submit(_hash_pieces, label, pieces, content)))

    def wait(self) -> None:
        """Waits for the queued hashes, after which no tensor is held."""
        for name, term in self._queued:
            self._terms[name] ^= term.result()
        self._queued.clear()

    def finish(self) -> Terms:
        self.wait()
        self._threads.shutdown()
        return Terms({name: (self._first_ranks[name], term.to_bytes(HASH_BYTES)) for name, term in self._terms.items()})


def _own_pieces(name: str, size_bytes: int, share: Shard) -> range:
    """The pieces that this rank hashes, near the rows that it loads. The name decides who gets the odd ones."""
    pieces, shift = max(1, cdiv(size_bytes, _PIECE_BYTES)), zlib.crc32(name.encode()) % share.count
    return range(*((index * pieces + shift) // share.count for index in (share.index, share.index + 1)))


def _hash_pieces(label: str, pieces: range, content: memoryview) -> int:
    term = 0
    for done, piece in enumerate(pieces):
        hashed = xxh3_128_digest(content[done * _PIECE_BYTES : (done + 1) * _PIECE_BYTES])
        term ^= xxh3_128_intdigest(f"{label} {piece} ".encode() + hashed)
    return term
