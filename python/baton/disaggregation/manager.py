"""Does the talking of a worker's hand-offs, and has its ranks move the bytes. The step loop never waits on it."""

import asyncio
from collections.abc import Callable, Sequence

from baton.args import ServerArgs
from baton.core.handoff.io import Effect, PeerEvent
from baton.core.handoff.link import BEATS_PER_TIMEOUT
from baton.core.handoff.protocol import ProtocolError
from baton.disaggregation.acceptor import Acceptor
from baton.disaggregation.context import Context
from baton.disaggregation.dialer import Dialer
from baton.disaggregation.identity import Identity
from baton.disaggregation.orders import Ping
from baton.net import listen
from baton.rpc import Caller
from baton.tasks import spawn
from baton.trust import warn_if_exposed


class Manager:
    def __init__(
        self,
        args: ServerArgs,
        identity: Identity,
        movers: Sequence[Sequence[Caller]],
        post: Callable[[PeerEvent], None],
    ) -> None:
        warn_if_exposed(args.host, args.peer_secret)
        timeout_s, checksums = args.disaggregation_peer_timeout, args.disaggregation_enable_kv_checksum
        self._context = Context(identity, movers, post, timeout_s, checksums, args.peer_secret)
        self._end = Acceptor(self._context) if args.disaggregation_mode == "prefill" else Dialer(self._context)
        self.port: int | None = None
        if isinstance(self._end, Acceptor):
            listener = listen(args.host, 0, "--host")
            self.port = listener.getsockname()[1]
            spawn(self._end.listen(listener))
        spawn(self._watch_ranks())

    def apply(self, effects: Sequence[Effect]) -> None:
        for effect in effects:
            self._end.apply(effect)

    async def _watch_ranks(self) -> None:
        """Our heartbeats must not vouch for a rank that is frozen: peers would wait on it for good."""
        context, beat_s = self._context, self._context.peer_timeout_s / BEATS_PER_TIMEOUT
        while True:
            await asyncio.sleep(beat_s)
            if not context.connections:
                continue
            answered = asyncio.gather(*(mover.call(Ping(), bool) for movers in context.movers for mover in movers))
            silent_beats = 1
            while not (await asyncio.wait([answered], timeout=beat_s))[0]:
                silent_beats += 1
                for connection in context.connections if silent_beats >= BEATS_PER_TIMEOUT else ():
                    connection.fail(ProtocolError("a rank of this worker has gone silent"))
