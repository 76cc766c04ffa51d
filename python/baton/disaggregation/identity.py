"""A worker's identity, and the check that a peer's KV cache means the same as its own."""

import hmac
from collections.abc import Sequence
from dataclasses import asdict
from itertools import product

from msgspec import Struct

from baton.core.handoff.events import Cause
from baton.core.handoff.protocol import VERSION
from baton.core.kv_cache.layout import KVCacheLayout
from baton.models.config import ModelConfig
from baton.utils.auth import prove
from baton.utils.errors import differences

# They change how a model is prompted or sampled, or how its weights are stored, but not what its cache holds.
_IMMATERIAL = (
    *("architecture", "context_length", "eos_token_ids", "sampling_defaults"),
    *("dtype", "tie_word_embeddings", "renames", "extras", "attention_layer", "recurrent_layer", "stage_starts"),
    "fused_qkv",
)
_PROOF_BYTES = 32
_MAX_SIZE = 1 << 20  # bounds the work that a peer can ask for


class PeerError(Exception):
    """A peer cannot be used, for the given cause."""

    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause


class Identity(Struct, frozen=True):
    """What a worker tells its peers about itself."""

    protocol: int
    incarnation: int  # drawn anew at every start
    fingerprint: dict[str, str]
    layouts: tuple[KVCacheLayout, ...]  # of the ranks that make up one DP rank; all DP ranks are alike


def fingerprint(config: ModelConfig, settings: dict[str, str]) -> dict[str, str]:
    """The settings that decide what a model's KV cache holds. They are not hashed, so that a mismatch can be named."""
    values = {name: value for name, value in asdict(config).items() if name not in _IMMATERIAL}
    return settings | {name: str(value) for name, value in values.items()}


def prove_each(secrets: Sequence[str], role: str, *nonces: bytes) -> bytes:
    return b"".join(prove(secret, role, *nonces) for secret in secrets)


def proved_secret(proofs: bytes, secrets: Sequence[str], role: str, *nonces: bytes) -> str:
    """The first of our secrets that the peer has proved. It has at most two."""
    for secret, proof in product(secrets, (proofs[:_PROOF_BYTES], proofs[_PROOF_BYTES:])):
        if hmac.compare_digest(proof, prove(secret, role, *nonces)):
            return secret
    problem = "the two workers have different values of --disaggregation-secret, or none and no key in common"
    raise PeerError(Cause.MISMATCH, problem)


def check_protocol(version: int) -> None:
    if version != VERSION:
        raise PeerError(Cause.MISMATCH, f"the peer speaks hand-off protocol {version}, and this worker {VERSION}")


def check_compatible(ours: Identity, theirs: Identity) -> None:
    """Raises PeerError unless the peer's cache can be read. Page sizes and topologies may differ."""
    check_protocol(theirs.protocol)
    if different := differences(ours.fingerprint, theirs.fingerprint):
        raise PeerError(Cause.MISMATCH, f"the peer runs another model: {different}")
    unshared = _drafts(ours) ^ _drafts(theirs)
    if not _are_sound(theirs.layouts) or _contents(theirs.layouts, unshared) != _contents(ours.layouts, unshared):
        raise PeerError(Cause.MISMATCH, "the peer lays its cache out in a way that this worker cannot read")


def shares_draft(ours: Identity, theirs: Identity) -> bool:
    return _drafts(ours) <= _drafts(theirs)


def _drafts(identity: Identity) -> set[str]:
    fields = (field for layout in identity.layouts for group in layout.groups for field in group.fields)
    return {field.name for field in fields if field.is_draft}


def _are_sound(layouts: Sequence[KVCacheLayout]) -> bool:
    """Whether all ranks share one set of block tables, and each has room for what it says that it holds."""
    tables = {
        (layout.page_size, *((g.name, g.window, g.recurrent, g.width) for g in layout.groups)) for layout in layouts
    }
    return len(tables) == 1 and all(
        0 < layout.page_size <= _MAX_SIZE and 0 < group.width <= _MAX_SIZE
        and len({field.name for field in group.fields}) == len(group.fields)
        and all(0 < field.ratio <= _MAX_SIZE and field.token_bytes > 0 for field in group.fields)
        and group.width * len(group.fields) <= _MAX_SIZE and group.entry_bytes(layout.page_size) < 1 << 50
        and group.min_block_bytes(layout.page_size) <= layout.block_bytes < 1 << 40
        for layout in layouts
        for group in layout.groups
    )  # fmt: skip


def _contents(layouts: Sequence[KVCacheLayout], ignored: set[str]) -> list[tuple[object, ...]]:
    """The cache that the ranks hold together. A field that several hold alike counts once."""
    contents: list[tuple[object, ...]] = []
    for groups in zip(*(layout.groups for layout in layouts), strict=True):
        fields = {field for group in groups for field in group.fields if field.name not in ignored}
        if sum(len(field.heads) * len(field.layers) for field in fields) > _MAX_SIZE:
            return []
        slabs = sorted(
            (f.name, f.dtype, f.parts, f.token_bytes, f.ratio, *slab)
            for f in fields
            for slab in product(f.heads, f.layers)
        )
        contents.append((groups[0].name, groups[0].window, groups[0].recurrent, slabs))
    return contents
