"""The digest of a worker's weights, from the hashes that its ranks take. It imports no torch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct, msgpack
from xxhash import xxh3_128_hexdigest

from baton.utils.errors import StartupError

HASH_BYTES = 16

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Terms(Struct, frozen=True):
    """A rank's part of each tensor's hash. The hash is the XOR of the terms of all ranks that share the tensor."""

    by_tensor: dict[str, tuple[int, bytes]]  # the first of the ranks that it shares the tensor with, and its term


def tensor_hashes(ranks: Iterable[Terms]) -> dict[str, int]:
    """Raises if two nodes have read different bytes for a tensor."""
    found: dict[tuple[int, str], int] = defaultdict(int)
    for terms in ranks:
        for name, (first_rank, term) in terms.by_tensor.items():
            found[first_rank, name] ^= int.from_bytes(term)
    hashes: dict[str, int] = {}
    for (rank, name), value in found.items():
        if hashes.setdefault(name, value) != value:
            raise StartupError(
                f"Rank {rank} has loaded another model: its weights differ in {name}; give all nodes the same files."
            )
    return hashes


def weights_digest(hashes: Mapping[str, int]) -> str:
    """The digest of a model's tensor hashes. Dummy weights have none, since the config decides them."""
    # A tied head is the same model whether or not it is stored.
    kept = (name for name in hashes if name != _HEAD or hashes[name] != hashes.get(_EMBEDDING))
    listed = [(name, hashes[name].to_bytes(HASH_BYTES)) for name in sorted(kept)]
    return xxh3_128_hexdigest(msgpack.encode(listed)) if listed else "dummy"
