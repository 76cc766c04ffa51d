"""Who a worker is, and whether another's cache means the same as its own."""

import hmac
from dataclasses import asdict

from msgspec import Struct, msgpack
from msgspec.structs import replace

from baton.core.handoff.io import Cause
from baton.core.handoff.protocol import VERSION
from baton.core.layout import CacheGroup, Layout
from baton.models.config import ModelConfig

# They change how a model is prompted or sampled, or how its weights are stored, but not what its cache holds.
_IMMATERIAL = (
    *("architecture", "context_length", "eos_token_ids", "sampling_defaults"),
    *("dtype", "tie_word_embeddings", "renames", "extras"),
)


class PeerError(Exception):
    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause


class Identity(Struct, frozen=True):
    protocol: int
    incarnation: int  # drawn anew at every start
    fingerprint: dict[str, str]
    layout: Layout


def fingerprint(config: ModelConfig, settings: dict[str, str]) -> dict[str, str]:
    """Kept as named values and not hashed, so that a mismatch can be named."""
    values = {name: value for name, value in asdict(config).items() if name not in _IMMATERIAL}
    return settings | {name: str(value) for name, value in values.items()}


def prove(secret: str, role: str, *nonces: bytes) -> bytes:
    """The nonces make a proof useless on another connection, and the role keeps it from being echoed."""
    return hmac.digest(secret.encode(), msgpack.encode((role, *nonces)), "sha256")


def check_protocol(version: int) -> None:
    if version != VERSION:
        raise PeerError(Cause.MISMATCH, f"the peer speaks hand-off protocol {version}, and this worker {VERSION}")


def differences(ours: dict[str, str], theirs: dict[str, str]) -> str:
    """Empty if the fingerprints are equal."""
    names = (name for name in ours | theirs if ours.get(name) != theirs.get(name))
    return "; ".join(f"{name} is {ours.get(name)} here and {theirs.get(name)} there" for name in names)


def check_compatible(ours: Identity, theirs: Identity) -> None:
    """Page sizes may differ."""
    check_protocol(theirs.protocol)
    if different := differences(ours.fingerprint, theirs.fingerprint):
        raise PeerError(Cause.MISMATCH, f"the peer runs another model: {different}")
    if not _is_sound(theirs.layout) or _contents(theirs.layout) != _contents(ours.layout):
        raise PeerError(Cause.MISMATCH, "the peer lays its cache out in a way that this worker cannot read")


def _contents(layout: Layout) -> list[CacheGroup]:
    return [replace(group, width=1) for group in layout.groups]


def _is_sound(layout: Layout) -> bool:
    size = layout.page_size
    return size > 0 and all(g.width > 0 and g.least_block_bytes(size) <= layout.block_bytes for g in layout.groups)
