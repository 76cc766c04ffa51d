"""The keys that a gateway shows its workers."""

import logging

from aiohttp import ClientError, ClientHandlerType, ClientRequest, ClientResponse

from baton.errors import RequestError
from baton.server.access import Clearance, clearance
from baton.trust import Keys

logger = logging.getLogger(__name__)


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
        if response.status != 401:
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
