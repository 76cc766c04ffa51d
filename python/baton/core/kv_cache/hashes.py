"""Page hashes: the names by which stores, gateways and routers know a prefix.

A page's hash is the SHA-256 of the hash before it and its own tokens, as little-endian int32. The chain begins with a
hash of the weights' identity and the salt. Stores keep pages under these names, so the recipe must never change.

A page's public hash is SGLang's, which a router can compute from a prompt alone. Its chain leaves the weights out, so
it names pages only in published KV events.
"""

from collections.abc import Iterable
from hashlib import sha256

import numpy as np

from baton.core.messages import Weights
from baton.core.tokens import TokenIds, page_keys

SHORT_BYTES = 8  # events carry only a hash's first bytes; a collision there can cost a hit, but never give a wrong one


def root_hash(weights: Weights, salt: str) -> bytes:
    """The hash before the first page. Each text is hashed by itself, so that none can run into the next."""
    texts = "baton page hash 1", weights.version, weights.digest, salt
    return sha256(b"".join(sha256(text.encode(errors="surrogatepass")).digest() for text in texts)).digest()


def public_root_hash(salt: str) -> bytes:
    return sha256(b"sglang-cache-salt-v1\0" + salt.encode(errors="surrogatepass")).digest() if salt else b""


def in_pairs(tokens: bytes) -> bytes:
    """Each packed token but the last, followed by the next."""
    return np.frombuffer(tokens, np.int32).repeat(2)[1:-1].tobytes()


def next_hash(before: bytes, page: bytes) -> bytes:
    return sha256(before + page).digest()


def page_hashes(before: bytes, tokens: TokenIds, page_size: int) -> list[bytes]:
    """The hash of each full page of the tokens that follow a hash."""
    return [before := next_hash(before, page) for page in page_keys(tokens, page_size)]


def shortened(hashes: Iterable[bytes]) -> list[int]:
    return [short_hash(hash) for hash in hashes]


def short_hash(hash: bytes) -> int:
    return int.from_bytes(hash[:SHORT_BYTES], "big", signed=True)
