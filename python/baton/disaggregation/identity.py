"""Who a worker is, and whether another's cache means the same as its own."""

import hmac
from dataclasses import asdict

from msgspec import Struct, msgpack

from baton.core.handoff.io import Cause
from baton.core.handoff.protocol import VERSION
from baton.core.layout import Layout
from baton.models.config import ModelConfig

# They change how a model is prompted or sampled, or how its weights are stored, but not what its cache holds.
_IMMATERIAL = ("architecture", "context_length", "dtype", "eos_token_ids", "sampling_defaults", "tie_word_embeddings")


class PeerError(Exception):
    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause


class Identity(Struct, frozen=True):
    protocol: int
    incarnation: int  # drawn anew at every start
    fingerprint: dict[str, str]
    layout: Layout


def fingerprint(config: ModelConfig, dtype: str, weights: str) -> dict[str, str]:
    """Kept as named values and not hashed, so that a mismatch can be named."""
    values = {name: value for name, value in asdict(config).items() if name not in _IMMATERIAL}
    return {"dtype": dtype, "weights": weights} | {name: str(value) for name, value in values.items()}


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
    if theirs.layout.groups != ours.layout.groups or theirs.layout.page_size < 1:
        raise PeerError(Cause.MISMATCH, "the peer lays its cache out in a way that this worker cannot read")
