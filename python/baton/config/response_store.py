"""The flags for the stored replies of `/v1/responses`, which workers and the gateway share."""

from dataclasses import dataclass

from baton.utils.flags import flag

_GROUP = "Stored responses"


@dataclass(frozen=True, kw_only=True)
class ResponseStoreArgs:
    """The bounds of the response store."""

    response_store_size: float = flag(512.0, _GROUP, minimum=0, maximum=1 << 20)
    """MiB of memory for the conversations that /v1/responses stores; 0 stores none"""
    response_store_ttl: float = flag(86_400.0, _GROUP, minimum=0.1, maximum=1e9)
    """seconds for which a stored response is kept after its last use"""
