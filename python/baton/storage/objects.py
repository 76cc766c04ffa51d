"""The header of a stored object, which docs/storage-format.md describes."""

import struct

from xxhash import xxh3_128_digest

from baton.storage.backend import Bytes

VERSION = 1
HEADER_BYTES = 64

_MAGIC = b"BATON-KV"
_HEADER = struct.Struct("<8sII16s32s")  # magic, version, its complement, checksum, key
_SUMMED = slice(32, None)  # the key and the payload
_ALL_ONES = 0xFFFFFFFF


class DamagedError(Exception):
    """An object is torn, or is not the one that its key names."""


def seal(stored: Bytes, key: bytes) -> Bytes:
    """Writes the header of an object whose payload is in place."""
    _HEADER.pack_into(stored.data, 0, _MAGIC, VERSION, VERSION ^ _ALL_ONES, b"", key)
    stored.data[16:32] = xxh3_128_digest(stored[_SUMMED].data)
    return stored


def payload_of(stored: Bytes, key: bytes) -> Bytes | None:
    """An object's payload, or None if it is in a later format."""
    if len(stored) < HEADER_BYTES:
        raise DamagedError("it has no header")
    magic, version, complement, checksum, own_key = _HEADER.unpack_from(stored.data)
    # Without the complement, a flipped bit would pass for a later format, which nobody removes.
    if magic != _MAGIC or version ^ complement != _ALL_ONES or version < VERSION:
        raise DamagedError("its header is not Baton's")
    if version > VERSION:
        return None
    if own_key != key:
        raise DamagedError("it was written under another key")
    if checksum != xxh3_128_digest(stored[_SUMMED].data):
        raise DamagedError("its checksum is wrong")
    return stored[HEADER_BYTES:]
