"""The commands by which a manager has its ranks, which hold the KV pool, expose and read KV cache."""

from msgspec import Struct

from baton.core.kv_cache.layout import Extent, KVCacheLayout


class Endpoint(Struct, frozen=True):
    """How to read one prefill rank's memory."""

    host: str | None  # None if it is where the bootstrap server is
    transports: dict[str, bytes]


class ExposeMemory(Struct, frozen=True, tag=True):
    """Lets a decode worker connect to the transports. It is answered by an Endpoint."""

    link: str


class Grant(Struct, frozen=True, tag=True):
    """Makes a lease's blocks readable. It is answered once they are."""

    link: str
    lease: int
    blocks: list[int]


class Revoke(Struct, frozen=True, tag=True):
    """Ends a lease's grants."""

    link: str
    lease: int


class Checksum(Struct, frozen=True, tag=True):
    """Asks for the checksum of granted bytes. It is answered by a ChecksumResult."""

    link: str
    pieces: bytes  # little-endian int64 pairs of offset and size


class ChecksumResult(Struct, frozen=True):
    """The answer to a Checksum."""

    value: int | None  # None if the pieces are not on offer


class Attach(Struct, frozen=True, tag=True):
    """Says where a prefill worker's ranks are. It is answered by an Attached.

    Only one DP rank is connected to at once, so that a peer that cannot be read is known before it is asked to compute.
    """

    link: str
    host: str
    layouts: tuple[KVCacheLayout, ...]
    endpoints: tuple[tuple[Endpoint, ...], ...]  # for each DP rank and layout
    takes_spare: bool = False  # it may use a transport that the flag does not name; a hand-off may not
    trial_dp_rank: int = 0


class Attached(Struct, frozen=True):
    """The answer to an Attach."""

    outcome: str  # the transports in use, or why there are none
    succeeded: bool = True
    is_mismatch: bool = False


class ReadPages(Struct, frozen=True, tag=True):
    """Reads KV pages from a peer. It is answered by a ReadResult, but only once no byte can land any more."""

    link: str
    dp_rank: int
    turn: int  # decides which of the ranks that hold the same field gives it
    sources: tuple[Extent, ...]
    targets: tuple[Extent, ...]
    verifies: bool


class ReadResult(Struct, frozen=True):
    """The answer to a ReadPages."""

    size_bytes: int = 0
    error: str | None = None
    breaks_link: bool = False
    sums: tuple[tuple[int, bytes, int], ...] = ()  # (source, its pieces, the checksum of what arrived)


class CloseLink(Struct, frozen=True, tag=True):
    """Drops all that a rank holds for a link that is down."""

    link: str


class CloseTransports(Struct, frozen=True, tag=True):
    """Closes the transports before the KV pool is freed. New links wait until it is back."""


class OpenTransports(Struct, frozen=True, tag=True):
    """Opens the transports again."""


TransferCommand = ExposeMemory | Checksum | Attach | ReadPages | CloseLink
