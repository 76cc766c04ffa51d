"""The thread that does a worker's hand-off I/O. The step loop never waits on it."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Thread
from typing import Any

from baton.args import ServerArgs, comma_list
from baton.core.handoff.io import Effect, PeerEvent
from baton.disaggregation.acceptor import Acceptor
from baton.disaggregation.context import Context
from baton.disaggregation.dialer import Dialer
from baton.disaggregation.identity import Identity
from baton.disaggregation.transports.base import Memory, TransportError, TransportOptions
from baton.disaggregation.transports.checksum import Checksummer
from baton.disaggregation.transports.select import open_transports
from baton.errors import StartupError
from baton.net import advertised_host, listen
from baton.trust import warn_if_exposed

_BLOCKING_CALLS = 256  # name look-ups and connects: those that hang must leave threads for the rest


class Manager:
    def __init__(
        self, args: ServerArgs, identity: Identity, memory: Memory, post: Callable[[PeerEvent | BaseException], None]
    ) -> None:
        """`post` is also given any fault of the manager's own: a worker that lost track of a read must not go on."""
        serves = args.disaggregation_mode == "prefill"
        warn_if_exposed(args.host, args.peer_secret)
        options = TransportOptions(
            serves, args.host, advertised_host(args.host), comma_list(args.disaggregation_ib_device)
        )
        try:
            transports = open_transports(args.disaggregation_transfer_backend, memory, options)
        except TransportError as error:
            raise StartupError(
                f"--disaggregation-transfer-backend {args.disaggregation_transfer_backend}: {error}"
            ) from None
        context = Context(
            identity=identity,
            transports=transports,
            checksummer=Checksummer(memory),
            post=post,
            peer_timeout_s=args.disaggregation_peer_timeout,
            wants_checksums=args.disaggregation_enable_kv_checksum,
            secret=args.peer_secret,
        )
        self._post = post
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(_BLOCKING_CALLS, "baton-peer"))
        self._loop.set_exception_handler(self._on_fault)
        self._end = Acceptor(context) if serves else Dialer(context)
        self.port: int | None = None
        if isinstance(self._end, Acceptor):
            listener = listen(args.host, 0, "--host")
            self.port = listener.getsockname()[1]
            self._server = self._loop.run_until_complete(asyncio.start_server(self._end.serve, sock=listener))
        Thread(target=self._loop.run_forever, name="baton-manager", daemon=True).start()

    def apply(self, effects: Sequence[Effect]) -> None:
        self._loop.call_soon_threadsafe(self._apply, effects)

    def _apply(self, effects: Sequence[Effect]) -> None:
        for effect in effects:
            self._end.apply(effect)

    def _on_fault(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # The loop also reports here what it survives, such as an accept that found no file descriptor.
        if "handle" in context:
            self._post(context["exception"])
        else:
            loop.default_exception_handler(context)
