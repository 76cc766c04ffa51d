"""Does the talking of a worker's hand-offs, and has its ranks move the bytes. The step loop never waits on it."""

from collections.abc import Sequence

from baton.core.handoff.events import Effect
from baton.core.handoff.protocol import ProtocolError
from baton.disaggregation.connection import ManagerContext
from baton.disaggregation.decode import DecodeManager
from baton.disaggregation.prefill import PrefillManager
from baton.utils.net import listen
from baton.utils.tasks import spawn


class HandoffManager:
    def __init__(self, context: ManagerContext, listening_host: str | None) -> None:
        """A prefill worker's listens, and a decode worker's dials."""
        self._context = context
        self._end: PrefillManager | DecodeManager = DecodeManager(context)
        self.port: int | None = None
        if listening_host is not None:
            listener = listen(listening_host, 0, "--host")
            self._end, self.port = PrefillManager(context), listener.getsockname()[1]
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
