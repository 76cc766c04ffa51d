"""The hand-off manager: carries out the core's effects, over its links and on its ranks.

The step loop never waits for it.
"""

from collections.abc import Sequence

from baton.core.handoff.events import Effect
from baton.core.handoff.protocol import ProtocolError
from baton.disaggregation.connection import ManagerContext
from baton.disaggregation.decode import DecodeManager
from baton.disaggregation.prefill import PrefillManager
from baton.utils.net import listen
from baton.utils.tasks import spawn


class HandoffManager:
    """A worker's end of its hand-offs: a `PrefillManager` or a `DecodeManager`."""

    def __init__(self, context: ManagerContext, listening_host: str | None) -> None:
        """A prefill worker's manager listens at the host. A decode worker has none, and dials."""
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
