"""A worker's role, which `/pd_role_switch` changes while it serves.

Every engine has both ends of a hand-off, so a switch changes little: which requests the worker is sent, how gently it
treats its streams, and whether it has a bootstrap server. Requests in progress end as they began.
"""

import asyncio
import importlib
import logging
import socket
from contextlib import AsyncExitStack

from msgspec import Struct

from baton.config.server_args import ServerArgs
from baton.disaggregation.identity import PeerError
from baton.engine.client import EngineClient
from baton.engine.messages import EngineReady
from baton.server.frontend import Frontend
from baton.utils.admin_messages import SwitchRole
from baton.utils.errors import RequestError, StartupError
from baton.utils.modes import Mode
from baton.utils.net import listen
from baton.utils.tasks import spawn

logger = logging.getLogger(__name__)

_REMEMBERED_S = 10.0
_MAX_ADDRESSES = 1024


def listen_for_bootstrap(args: ServerArgs) -> socket.socket:
    return listen(args.host, args.disaggregation_bootstrap_port, "--disaggregation-bootstrap-port")


def _import_http_library() -> None:
    """Imports aiohttp late, so that workers without a bootstrap server never do."""
    importlib.import_module("baton.disaggregation.dialer")


class _RoleChanged(Struct, frozen=True):
    """Tells the other front ends of a switch."""

    role: Mode
    has_bootstrap: bool


class RoleSwitcher:
    """Switches a worker's role. In the first front end it also owns the bootstrap server."""

    def __init__(
        self, args: ServerArgs, frontend: Frontend, engine: EngineClient, ready: EngineReady, stack: AsyncExitStack
    ) -> None:
        self.can_switch = args.enable_pd_role_switch
        self._args, self._frontend, self._engine, self._ready, self._stack = args, frontend, engine, ready, stack
        self._has_bootstrap = False
        if self.can_switch:  # the import would hold up the streams of a worker that has switched
            spawn(asyncio.to_thread(_import_http_library))
        self._one_at_a_time = asyncio.Lock()
        self._lookups: dict[tuple[str, int], asyncio.Task[bool]] = {}
        frontend.group.handle(_RoleChanged, self._follow)

    async def serve_bootstrap(self, listener: socket.socket) -> None:
        """Starts the bootstrap server. It stays open after a switch to decode, for the hand-offs in progress."""
        await asyncio.to_thread(_import_http_library)
        from baton.disaggregation.bootstrap import Listing, serve_bootstrap

        assert self._ready.manager_port is not None
        listing = Listing(self._ready.identity, self._ready.manager_port)
        await self._stack.enter_async_context(serve_bootstrap(listener, listing))
        self._has_bootstrap = True

    async def switch(self, role: Mode) -> None:
        async with self._one_at_a_time:
            if role is self._frontend.mode:
                return
            if role is Mode.PREFILL and not self._has_bootstrap:
                try:
                    await self.serve_bootstrap(self._stack.enter_context(listen_for_bootstrap(self._args)))
                except StartupError as error:
                    raise RequestError(str(error)) from None
            await self._engine.call_admin(SwitchRole(role is Mode.DECODE))
            logger.info("The role has changed from %s to %s", self._frontend.mode, role)
            self._frontend.group.announce(changed := _RoleChanged(role, self._has_bootstrap))
            self._follow(changed)
            await self._frontend.group.settle()

    def _follow(self, changed: _RoleChanged) -> None:
        self._has_bootstrap = changed.has_bootstrap
        self._frontend.switch_role(changed.role, self._is_own_address)
        for notify in self._engine.on_state_change:
            notify()

    async def _is_own_address(self, host: str, port: int) -> bool:
        """Asks the bootstrap server who it is, since a router may know this worker by any name."""
        if not self._has_bootstrap:
            return False
        if (lookup := self._lookups.get((host, port))) is None:
            lookup = asyncio.create_task(self._look_up(host, port))
            if len(self._lookups) < _MAX_ADDRESSES:
                self._lookups[host, port] = lookup
                asyncio.get_running_loop().call_later(_REMEMBERED_S, self._lookups.pop, (host, port))
        return await asyncio.shield(lookup)

    async def _look_up(self, host: str, port: int) -> bool:
        from baton.disaggregation.bootstrap import look_up
        from baton.disaggregation.dialer import addresses_of

        try:
            async with asyncio.timeout(self._args.disaggregation_peer_timeout):
                _, listing = await look_up(await addresses_of(host), port)
        except (PeerError, OSError, ValueError):
            return False  # it then writes the whole reply, which is right for either copy
        return listing.identity.incarnation == self._ready.identity.incarnation
