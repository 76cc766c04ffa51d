"""The keys that a gateway shows its workers, and to nobody else."""

import errno
import logging
import socket

from aiohttp import AddrInfoType, ClientError, ClientHandlerType, ClientRequest, ClientResponse

from baton.errors import RequestError
from baton.peers import peer_host
from baton.server.access import Clearance, clearance
from baton.trust import Keys

logger = logging.getLogger(__name__)


def peer_socket(target: AddrInfoType) -> socket.socket:
    """The gateway's session makes one for each address that it is about to dial, whatever name led there."""
    family, kind, protocol, _, address = target
    try:
        peer_host(str(address[0]))
    except ValueError as error:
        raise OSError(errno.EACCES, str(error)) from None
    return socket.socket(family, kind, protocol)


class Credentials:
    """Middleware for the gateway's session. The admin key goes only where the user's would not do."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._refusing: set[str] = set()  # a listed worker is redialled several times a second

    async def __call__(self, request: ClientRequest, send: ClientHandlerType) -> ClientResponse:
        is_admin = clearance(request.method, request.url.path) is not Clearance.USER
        user, admin = self._keys.user, self._keys.admin
        if key := (admin or user) if is_admin else (user or admin):
            request.headers["Authorization"] = f"Bearer {key}"
        response = await send(request)
        worker = str(request.url.origin())
        if 300 <= response.status < 400:
            response.close()
            raise ClientError("it answers with a redirect, which the gateway does not follow")
        if response.status not in (401, 403):
            self._refusing.discard(worker)
            return response
        response.close()
        problem = "refuses the gateway's key" if key else "needs a key, and the gateway has none"
        if is_admin:
            raise RequestError(f"The worker at {worker} {problem}; give both the same --admin-api-key.", status=502)
        complaint = f"it {problem}; give both the same --api-key"
        if worker not in self._refusing:
            self._refusing.add(worker)
            logger.error("Not using the worker at %s: %s", worker, complaint)
        raise ClientError(complaint)
