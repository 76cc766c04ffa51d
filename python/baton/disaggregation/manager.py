"""Does the talking of a worker's hand-offs, and has its ranks move the bytes. The step loop never waits on it."""

from collections.abc import Callable, Sequence

from baton.args import ServerArgs
from baton.core.handoff.io import Effect, PeerEvent
from baton.core.handoff.protocol import ProtocolError
from baton.disaggregation.acceptor import Acceptor
from baton.disaggregation.context import Context
from baton.disaggregation.dialer import Dialer
from baton.disaggregation.identity import Identity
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

    def apply(self, effects: Sequence[Effect]) -> None:
        for effect in effects:
            self._end.apply(effect)

    @property
    def has_links(self) -> bool:
        return bool(self._context.connections)

    def hang_up(self, reason: str) -> None:
        for connection in self._context.connections:
            connection.fail(ProtocolError(reason))
