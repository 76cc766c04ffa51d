"""The gateway's HTTP session with its workers: which addresses it dials, and which key it shows."""

import errno
import logging
import socket

from aiohttp import AddrInfoType, ClientError, ClientHandlerType, ClientRequest, ClientResponse

from baton.server.auth import AuthLevel, auth_level
from baton.utils.auth import Keys
from baton.utils.errors import RequestError
from baton.utils.peers import peer_host

logger = logging.getLogger(__name__)


def peer_socket(target: AddrInfoType) -> socket.socket:
    """The socket factory of the gateway's session. It checks each address to be dialled, whatever name led there."""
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
        is_admin = auth_level(request.method, request.url.path) is not AuthLevel.USER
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
        if response.status == 403:  # which is also the answer to a WebSocket that has no route
            complaint += ", unless it is not a worker at all"
        if worker not in self._refusing:
            self._refusing.add(worker)
            logger.error("Not using the worker at %s: %s", worker, complaint)
        raise ClientError(complaint)
