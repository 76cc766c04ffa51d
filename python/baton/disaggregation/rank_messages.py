"""What a manager asks of the ranks, which hold the memory and move the bytes."""

from msgspec import Struct

from baton.core.kv_cache.layout import Extent, KVCacheLayout


class Endpoint(Struct, frozen=True):
    """How to read one prefill rank's memory."""

    host: str | None  # None if it is where the bootstrap server is
    transports: dict[str, bytes]


class ExposeMemory(Struct, frozen=True, tag=True):
    """Lets a decode worker connect. Answered by an Endpoint."""

    link: str


class Grant(Struct, frozen=True, tag=True):
    """Answered once the blocks can be read."""

    link: str
    lease: int
    blocks: list[int]


class Revoke(Struct, frozen=True, tag=True):
    link: str
    lease: int


class Checksum(Struct, frozen=True, tag=True):
    """Answered by a Sum."""

    link: str
    pieces: bytes  # little-endian int64 pairs of offset and size


class ChecksumResult(Struct, frozen=True):
    value: int | None  # None if the pieces are not on offer


class Attach(Struct, frozen=True, tag=True):
    """Connects to the ranks of a prefill worker that hold something of this one's. Answered by an Attached."""

    link: str
    host: str
    layouts: tuple[KVCacheLayout, ...]
    endpoints: tuple[tuple[Endpoint, ...], ...]  # for each DP rank and layout


class Attached(Struct, frozen=True):
    outcome: str  # the transports in use, or why there are none
    succeeded: bool = True
    is_mismatch: bool = False


class ReadPages(Struct, frozen=True, tag=True):
    """Answered by a Landed, but only once no byte of it can land any more."""

    link: str
    dp_rank: int
    turn: int  # decides which of the ranks that hold the same field gives it
    sources: tuple[Extent, ...]
    targets: tuple[Extent, ...]
    verifies: bool


class ReadResult(Struct, frozen=True):
    size_bytes: int = 0
    error: str | None = None
    breaks_link: bool = False
    sums: tuple[tuple[int, bytes, int], ...] = ()  # (source, its pieces, the checksum of what arrived)


class CloseLink(Struct, frozen=True, tag=True):
    """The link is down."""

    link: str


class CloseTransports(Struct, frozen=True, tag=True):
    """The KV pool is about to be freed. New links wait until it is back."""


class OpenTransports(Struct, frozen=True, tag=True):
    pass


TransferCommand = ExposeMemory | Checksum | Attach | ReadPages | CloseLink
