"""A worker's role, which `/pd_role_switch` changes while it serves.

Every engine has both ends of a hand-off, so a switch changes little: which requests the worker is sent, how gently it
treats its streams, and whether it has a bootstrap server. Requests in progress end as they began.
"""

import asyncio
import importlib
import logging
import socket
from contextlib import AsyncExitStack

from baton.config.server_args import ServerArgs
from baton.disaggregation.identity import PeerError
from baton.engine.client import EngineClient
from baton.engine.messages import EngineReady
from baton.server.frontend import Frontend
from baton.utils.admin_messages import SwitchRole
from baton.utils.errors import RequestError, StartupError
from baton.utils.modes import Mode
from baton.utils.net import listen

logger = logging.getLogger(__name__)

_REMEMBERED_S = 10.0
_MAX_ADDRESSES = 1024


def listen_for_bootstrap(args: ServerArgs) -> socket.socket:
    return listen(args.host, args.disaggregation_bootstrap_port, "--disaggregation-bootstrap-port")


class Roles:
    """Switches a worker's role, and owns its bootstrap server."""

    def __init__(
        self, args: ServerArgs, frontend: Frontend, engine: EngineClient, ready: EngineReady, stack: AsyncExitStack
    ) -> None:
        self.can_switch = args.enable_pd_role_switch
        self._args, self._frontend, self._engine, self._ready, self._stack = args, frontend, engine, ready, stack
        self._has_bootstrap = False
        self._one_at_a_time = asyncio.Lock()
        self._lookups: dict[tuple[str, int], asyncio.Task[bool]] = {}

    async def serve_bootstrap(self, listener: socket.socket) -> None:
        """It stays open after a switch to decode, for the hand-offs that are on their way."""
        # Other workers are spared its HTTP library, whose import would hold up the streams of one that switches.
        await asyncio.to_thread(importlib.import_module, "baton.disaggregation.bootstrap")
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
            self._frontend.switch_role(role, self._is_own_address)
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
